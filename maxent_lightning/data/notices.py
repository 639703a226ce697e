"""Telling the user what was done to their data."""

import logging

from lightning.pytorch.utilities import rank_zero_only

warn = rank_zero_only(logging.getLogger(__package__).warning)
