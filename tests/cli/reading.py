"""Reads what the commands print, as a person or a shell would."""

import re
import shlex


def on_one_line(output):
    return " ".join(output.split())


def commands_in(output, start):
    """The words of each command that begins with `start`. Its later lines are indented."""
    joined = re.sub(r"\\?\n  +", " ", output)
    return [shlex.split(line) for line in joined.splitlines() if line.startswith(start)]


def tables_in(output):
    """Each table as a list of rows, and each row as its cells by their columns' titles.

    The rule beneath the titles shows where the columns are.
    """
    tables = []
    for block in output.split("\n\n"):
        lines = block.splitlines()
        for number, line in enumerate(lines):
            if re.fullmatch(r"-+( +-+)+", line):
                spans = [slice(*found.span()) for found in re.finditer("-+", line)]
                titles = [on_one_line(" ".join(each[s] for each in lines[:number])) for s in spans]
                cells = [[row[span].strip() for span in spans] for row in lines[number + 1 :]]
                tables.append([dict(zip(titles, row, strict=True)) for row in cells])
    return tables


def row_of(output, name):
    """The cells of the rows that begin with this name, from all tables."""
    cells = {}
    for table in tables_in(output):
        for row in table:
            if next(iter(row.values())) == name:
                cells |= row
    return cells


def width_of(output):
    return max(map(len, output.splitlines()))
