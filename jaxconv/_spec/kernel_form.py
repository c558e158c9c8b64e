"""How a kernel is stored."""

from typing import NamedTuple

from jaxconv._spec.sizes import Shape


class KernelForm(NamedTuple):
    """A copy of a large kernel can cost more than the layer, so a pass takes it as it is stored."""

    order: str = "KCO"  # Of the spatial axes (K), the channels (C) and the features (O).
    flipped: bool = False  # Whether every spatial axis is reversed.

    def axes(self, rank: int) -> Shape:
        """For each stored axis, its place in `(*K, C, O)`."""
        places = {"K": range(rank), "C": [rank], "O": [rank + 1]}
        return tuple(place for letter in self.order for place in places[letter])

    def exchanged(self) -> "KernelForm":
        """The same array, as the kernel of a layer whose channels are these features."""
        return self._replace(order=self.order.translate(str.maketrans("CO", "OC")))


USUAL = KernelForm()
MIRRORED = KernelForm("KOC", flipped=True)  # With one group, the mirror image's usual form.
