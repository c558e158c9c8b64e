"""Tables that print in a terminal and in a notebook."""

import abc
import html


class Table(abc.ABC):
    @abc.abstractmethod
    def _records(self) -> list[dict[str, str]]:
        """Each row's cells, by the name of their column."""

    def _rows(self) -> list[list[str]]:
        """The header, then the body. A column that is empty throughout is left out."""
        body = self._records()
        header = [name for name in body[0] if any(row[name] for row in body)]
        return [header, *([row[name] for name in header] for row in body)]

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def _repr_html_(self) -> str:
        def row(tag: str, cells: list[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        header, *body = self._rows()
        return f"<table>{row('th', header)}{''.join(row('td', cells) for cells in body)}</table>"
