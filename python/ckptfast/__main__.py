"""``python -m ckptfast``."""

from ckptfast.cli import main

if __name__ == "__main__":
    main(prog_name="ckptfast")
