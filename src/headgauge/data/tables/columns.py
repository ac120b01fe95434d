"""Matches the columns of a table to roles, such as text, label or prompt."""

from collections.abc import Iterable, Mapping, Sequence

from headgauge.data.sources.records import RawRecord, RawTable, plain_name
from headgauge.errors import HeadgaugeError, short_list


class Columns:
    """Holds the column of a record that plays each role, and gives each column at most one role.

    The roles that the user has named are settled first, and a settled role never changes. An
    empty name settles a role without a column.
    """

    def __init__(self, record: RawRecord, table: RawTable, named: Mapping[str, str]) -> None:
        self.cells = record.cells
        self.table = table
        self.by_role: dict[str, str] = {}
        self._settled = set(named)
        for role, name in named.items():
            if not name:
                continue
            column = name if name in self.cells else self.find(plain_name(name))
            if column:
                self.by_role[role] = column

    def has(self, *roles: str) -> bool:
        """Tells whether every one of these roles has a column."""
        return all(role in self.by_role for role in roles)

    def plain_name_of(self, role: str) -> str:
        """Returns the plain name of a role's column, which is empty if there is none."""
        return plain_name(self.by_role.get(role, ""))

    def find(self, *aliases: str) -> str | None:
        """Returns the column of the first of these plain names that has no role yet."""
        for alias in aliases:
            matches = [column for column in self.cells if plain_name(column) == alias]
            if len(matches) > 1:
                raise HeadgaugeError(
                    f"{self.table.source} has two columns named {matches[0]!r}; rename one."
                )
            if matches and matches[0] not in self.by_role.values():
                return matches[0]
        return None

    def take(self, **aliases_by_role: Sequence[str]) -> None:
        """Finds a column for each of these roles that is not settled, or else for none of them."""
        open_roles = [role for role in aliases_by_role if role not in self._settled]
        columns = {}
        for role in open_roles:
            column = self.find(*aliases_by_role[role])
            if column:
                columns[role] = column
        if len(columns) == len(open_roles):
            self.by_role |= columns
            self._settled.update(open_roles)

    def missing(self, wanted: str, advice: str) -> HeadgaugeError:
        """Returns the error for a table that has no column `wanted`."""
        return missing_column(self.table.source, wanted, self.cells, advice)


def missing_column(source: str, wanted: str, header: Iterable[str], advice: str) -> HeadgaugeError:
    """Returns an error that lists the columns that there are, and ends with `advice`."""
    return HeadgaugeError(
        f"{source} has no column {wanted} (found: {short_list(header, 12)}); {advice}."
    )
