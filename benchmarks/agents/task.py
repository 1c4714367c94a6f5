"""Define the task that every client performs: read the pages of a log, write a report, and print an answer."""

import re

PROMPT = "Read every page of the log, write report.txt, and sum up."
REPORT_FILE_NAME = "report.txt"
EXPECTED_REPORT = "\n".join(f"Table {number} was copied and its checksum matched." for number in range(1, 21))
# This text precedes the tool call that writes the report, so a fault in that call occurs after output has started.
REPORT_PREAMBLE = "I have read the whole log, and will now write the report."
EXPECTED_ANSWER = " ".join(f"Step {number} of the migration went through." for number in range(1, 21))

# A page has about 8 KB, which is below the size at which any client truncates tool output.
_LINES_PER_PAGE = 200
_PAGE_HEADING = re.compile(r"Log page (\d+)\.")


def get_page_path(directory, page_number):
    return directory / f"page-{page_number}.txt"


def format_page_heading(page_number):
    return f"Log page {page_number}."


def find_last_page_number(text):
    """Return the highest page number in a heading in `text`, or 0 if there is none."""
    return max(map(int, _PAGE_HEADING.findall(text)), default=0)


def write_pages(directory, page_count):
    for page_number in range(1, page_count + 1):
        lines = [f"batch {page_number}, row {row}: copied and verified" for row in range(_LINES_PER_PAGE)]
        get_page_path(directory, page_number).write_text("\n".join([format_page_heading(page_number), *lines]))


def read_report(directory):
    """Return the text of the report in `directory`, or None if it has not been written."""
    path = directory / REPORT_FILE_NAME
    return path.read_text() if path.exists() else None
