"""Define the arguments and tools that the Python agents share. The agents have no error handling of their own."""

import os
import sys
from pathlib import Path

MODEL = os.environ["MODEL"]
PROMPT = sys.argv[1]
MAX_TURNS = 50


def read_file(path: str) -> str:
    """Read a text file."""
    return Path(path).read_text()


def write_file(path: str, text: str) -> str:
    """Write a text file."""
    Path(path).write_text(text)
    return "Wrote file."


TOOLS = [read_file, write_file]
