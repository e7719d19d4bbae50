"""`python train.py agent=sac env=dog-run`, or `from train import train` in a notebook."""

if __name__ == "__main__":
    import sys

    from canter.cli import main

    main(["train", *sys.argv[1:]])
else:
    from canter import train  # noqa: F401
