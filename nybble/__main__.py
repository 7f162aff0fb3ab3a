"""`python -m nybble`, the same as the `nybble` command."""

from nybble.train.commands.cli import main

if __name__ == "__main__":
    main()
