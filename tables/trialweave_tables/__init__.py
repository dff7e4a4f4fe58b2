"""Tables as people save them, for sites and the coordinator alike."""

from trialweave_tables.cells import Value
from trialweave_tables.reading import SUFFIXES, read_table
from trialweave_tables.settings import read_toml
from trialweave_tables.table import Table

__all__ = ["SUFFIXES", "Table", "Value", "read_table", "read_toml"]
