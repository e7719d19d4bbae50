"""Who may talk to a learner: its token, its self-signed certificate, and the private files that hold them.

The token and the key are kept in the user's private folder. The run folder's token file has only the address and the
certificate, which says where to find the token. So a copy of the run folder gives no access.
"""

import dataclasses
import hashlib
import json
import re
import secrets
from datetime import datetime
from pathlib import Path

from canter.runs.run import FORMAT_VERSION, check_version
from canter.utils.errors import CanterError, require
from canter.utils.files import read_json, write_json
from canter.utils.private import private_folder, write_private

TOKEN_FILE, KEY_FILE = "actor.token", "learner.key"
SERVER_NAME = "canter-learner"  # an actor trusts one certificate, so the host's real name is not checked


def split_address(address: str, setting: str) -> tuple[str, int]:
    """The host, which is loopback if there is none, and the port."""
    found = re.fullmatch(r"(?:(\[[\w:.%]+\]|[\w.-]*):)?([0-9]{1,5})", address)
    if found is None or int(found[2]) > 65535 or found[1] in ("unix", "unix-abstract"):
        raise CanterError(f"{setting}={address} is not HOST:PORT, such as 127.0.0.1:50051.")
    return found[1] or "127.0.0.1", int(found[2])


@dataclasses.dataclass
class Access:
    """All that an actor needs."""

    token: str = dataclasses.field(repr=False)
    certificate: str
    address: str = ""
    run: str = ""  # names the actors' spools, and stays when the token and the certificate are replaced

    def __post_init__(self) -> None:
        self.run = self.run or self._fingerprint

    @property
    def _fingerprint(self) -> str:
        return hashlib.sha256(self.certificate.encode()).hexdigest()[:12]

    @property
    def token_file(self) -> Path:
        """The file with the token, which an actor on another machine needs a copy of."""
        return private_folder() / "learners" / self._fingerprint / TOKEN_FILE

    def write(self, run_dir: Path, key: bytes) -> None:
        data = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        try:
            write_private(self.token_file.with_name(KEY_FILE), key)
            write_private(self.token_file, json.dumps(data, indent=1).encode())
        except OSError as error:
            raise CanterError(
                f"Cannot keep the learner's token: {error}. Set XDG_CONFIG_HOME to a folder of your own."
            ) from None
        if (run_dir / TOKEN_FILE).exists() and self._parse(run_dir / TOKEN_FILE).token:
            (run_dir / KEY_FILE).unlink(missing_ok=True)  # format 1 kept the token and the key in the run
        write_json(run_dir / TOKEN_FILE, data | {"token": "", "token_file": str(self.token_file)})

    @classmethod
    def read(cls, path: Path) -> "Access":
        """From a private token file, or from the one in a run folder of this user."""
        access = cls._parse(path)
        if not access.token:
            if not access.token_file.exists():
                raise CanterError(
                    f"{path} holds no token. On the learner's machine, the file to copy is "
                    f"~/.config/canter/learners/{access._fingerprint}/{TOKEN_FILE}; the learner prints its full path."
                )
            path = access.token_file
            access.token = cls._parse(path).token
        _check_private(path)
        return access

    @classmethod
    def _parse(cls, path: Path) -> "Access":
        try:
            data = {"run": "", **read_json(path)}
            check_version(data["format_version"], path)
            access = cls(*(data[key].strip() for key in ("token", "certificate", "address", "run")))
            if re.fullmatch("[0-9a-f]{12}", access.run):
                return access
        except OSError as error:
            raise CanterError(f"Cannot read the token file {path}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            pass
        raise CanterError(
            f"{path} is not a token file. Copy the {TOKEN_FILE} that the learner names as it starts."
        )


def learner_identity(run_dir: Path) -> tuple[Access, bytes]:
    """The run's access and its private key. They are made once, so actors outlive a learner's restart.

    A run from another user or machine gets new ones, and so does one of format 1, whose copies all hold the old.
    """
    name = ""
    if (run_dir / TOKEN_FILE).exists():
        earlier = Access._parse(run_dir / TOKEN_FILE)
        name, key_file = earlier.run, earlier.token_file.with_name(KEY_FILE)
        if earlier.token_file.exists() and key_file.exists():
            _check_private(key_file)
            return Access.read(earlier.token_file), key_file.read_bytes()
    key, certificate = _self_signed()
    return Access(secrets.token_urlsafe(32), certificate.decode().strip(), run=name), key


def _check_private(path: Path) -> None:
    if path.stat().st_mode & 0o077:
        raise CanterError(f"Other users can read or change {path}. Make it private with chmod 600.")


def _self_signed() -> tuple[bytes, bytes]:
    require("cryptography", "remote")
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, SERVER_NAME)])
    # Valid at any time, because a robot's clock is often wrong.
    valid = datetime(1970, 1, 1), datetime(9999, 12, 31)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *valid)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return private, certificate.public_bytes(Encoding.PEM)
