import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def table(page, first_heading):
    """The rows, as cells, of the first table with this first heading; the headings are the first row."""
    text = re.search(rf"^\| {re.escape(first_heading)} \|.*\n(\|.*\n)+", (ROOT / page).read_text(), re.MULTILINE)[0]
    headings, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in text.splitlines())
    return [headings, *rows]
