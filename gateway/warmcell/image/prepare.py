"""From the settings to a template that is ready to clone."""

import logging

from warmcell.image import images, template
from warmcell.image.recipe import Recipe
from warmcell.image.shelf import Progress
from warmcell.image.template import Template
from warmcell.machine import memory
from warmcell.machine.base import Size
from warmcell.machine.qemu import Qemu
from warmcell.settings import Settings

log = logging.getLogger(__name__)


async def prepare(
    settings: Settings, progress: Progress = log.info, *, recipe: Recipe | None = None, fresh: bool = False
) -> Template:
    """Builds what is missing, which takes minutes the first time and milliseconds after that."""
    memory.check_access()
    recipe = recipe or images.recipe_named(settings.home, settings.image)
    image = await images.obtain(settings.home, recipe, progress, fresh=fresh)
    backend = Qemu(image.tools.path, image.tools.facts["debian"]["qemu-system-x86"])
    size = Size(settings.memory_mib, settings.cpus, settings.disk_mib)
    return await template.obtain(recipe, image, backend, size, progress)
