"""Tables as people save them, for sites and the coordinator alike."""

from trialweave_tables.cells import Value
from trialweave_tables.reading import SUFFIXES, read_table
from trialweave_tables.settings import read_toml
from trialweave_tables.table import Table
from trialweave_tables.writing import write_csv, write_rows

__all__ = ["SUFFIXES", "Table", "Value", "read_table", "read_toml", "write_csv", "write_rows"]
