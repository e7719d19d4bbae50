"""Who may talk to a learner: its token, its self-signed certificate, and the private files that hold them."""

import dataclasses
import hashlib
import json
import re
import secrets
from datetime import datetime
from pathlib import Path

from canter.runs.run import FORMAT_VERSION, check_version
from canter.utils.errors import CanterError, require
from canter.utils.files import read_json, write_atomic

TOKEN_FILE, KEY_FILE = "actor.token", "learner.key"
SERVER_NAME = "canter-learner"  # an actor trusts one certificate only, so the host's own name plays no part


def split_address(address: str, setting: str) -> tuple[str, int]:
    """The host, which is loopback if there is none, and the port."""
    found = re.fullmatch(r"(?:(\[[\w:.%]+\]|[\w.-]*):)?([0-9]{1,5})", address)
    if found is None or int(found[2]) > 65535 or found[1] in ("unix", "unix-abstract"):
        raise CanterError(f"{setting}={address} is not HOST:PORT, such as 127.0.0.1:50051.")
    return found[1] or "127.0.0.1", int(found[2])


@dataclasses.dataclass
class Access:
    """The contents of a token file: all that an actor needs."""

    token: str = dataclasses.field(repr=False)
    certificate: str
    address: str = ""

    @property
    def run(self) -> str:
        """A name for the run that gives nothing away."""
        return hashlib.sha256(self.certificate.encode()).hexdigest()[:12]

    def write(self, path: Path) -> None:
        data = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        write_atomic(path, json.dumps(data, indent=1).encode(), mode=0o600)

    @classmethod
    def read(cls, path: Path) -> "Access":
        try:
            _check_private(path)
            data = read_json(path)
            check_version(data["format_version"], path)
            return cls(*(data[key].strip() for key in ("token", "certificate", "address")))
        except OSError as error:
            raise CanterError(f"Cannot read the token file {path}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise CanterError(
                f"{path} is not a token file. Copy {TOKEN_FILE} from the learner's run."
            ) from None


def learner_identity(run_dir: Path) -> tuple[Access, bytes]:
    """The run's access and its private key. They are made once, so actors outlive a learner's restart."""
    if (run_dir / TOKEN_FILE).exists() and (run_dir / KEY_FILE).exists():
        _check_private(run_dir / KEY_FILE)
        return Access.read(run_dir / TOKEN_FILE), (run_dir / KEY_FILE).read_bytes()
    key, certificate = _self_signed()
    return Access(secrets.token_urlsafe(32), certificate.decode().strip()), key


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
