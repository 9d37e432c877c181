"""What the image's recipe has chosen for its guests. The host puts a file in the initrd for each."""

from pathlib import Path

from warmcell_guest.shared.paths import STOCK_KERNEL_FLAG

STOCK_KERNEL = (Path(__file__).parents[2] / STOCK_KERNEL_FLAG).exists()
