"""A template imports this, to prepare the virtual GPU for its ranks."""

from fakepg._device import switch

switch.prepare()
