"""The rules, one file for each family. Importing the package fills the table."""

from tensmith.rewrite.rules import views

__all__ = ["views"]
