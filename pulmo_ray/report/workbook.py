"""A page's tables as one Excel workbook, with a sheet for each. Text is written as text, never as a formula."""

import io
import re
from datetime import datetime
from numbers import Real

import numpy as np
import pandas as pd

# Larger tables are in the CSV files.
_MOST_ROWS = 10_000


def workbook(tables: list[tuple[str, pd.DataFrame]]) -> bytes:
    import xlsxwriter

    with xlsxwriter.Workbook(buffer := io.BytesIO(), {"in_memory": True}) as book:
        book.set_properties({"created": datetime(2000, 1, 1)})  # So that the same tables give the same file.
        bold = book.add_format({"bold": True})
        for number, (title, table) in enumerate(tables, 1):
            sheet = book.add_worksheet(f"{number} {re.sub(r'[^A-Za-z0-9 ,-]', ' ', title)}"[:31].strip())
            sheet.write_string(0, 0, title, bold)
            for column, (name, values) in enumerate(table.head(_MOST_ROWS).items()):
                sheet.write_string(1, column, str(name).replace("_", " "), bold)
                for row, value in enumerate(values, 2):
                    if isinstance(value, Real) and np.isfinite(float(value)):
                        sheet.write_number(row, column, float(value))
                    elif not pd.isna(value):
                        sheet.write_string(row, column, str(value).replace("\u00a0", " "))
            sheet.freeze_panes(2, 0)
            sheet.autofit()
    return buffer.getvalue()
