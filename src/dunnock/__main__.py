import contextlib
import sys


def main() -> None:
    if sys.argv[1:3] == ["exec", "--"] and sys.argv[3:]:  # Loading the parser would double a small program's start.
        from dunnock.cli.launching import become
        from dunnock.ir.errors import DunnockError

        with contextlib.suppress(DunnockError):  # The command meets it again, and reports it.
            become(sys.argv[3:])
    from dunnock.cli import app

    app.main()


if __name__ == "__main__":
    main()
