"""A new template is kept only if two clones of it pass these."""

from warmcell.errors import BuildError
from warmcell.image import warmup
from warmcell.image.recipe import Recipe
from warmcell.link import identity
from warmcell.link.link import Link


async def first_clone(link: Link) -> dict[str, str]:
    """Returns the state of its random generators."""
    await identity.assign(link, session="check", env={})
    count, printed = await warmup.run(link, "print(__import__('os').getcwd())", "a first cell")
    if (count, printed) != (1, "/workspace\n"):
        raise BuildError(
            f"the new template is not clean: its first cell was [{count}] and printed {printed!r}"
        )
    return await warmup.inspect(link, "generators()", dict[str, str])


async def second_clone(link: Link, recipe: Recipe, others: dict[str, str]) -> None:
    same = [int(at) for at, state in (await first_clone(link)).items() if others.get(at) == state]
    if same:
        names = await warmup.inspect(link, f"name_generators({same})", list[str])
        if unexpected := [name for name in names if name not in recipe.shared_generators]:
            raise BuildError(
                f"every clone would draw the same random numbers from {', '.join(unexpected)}. Seed it "
                "again in the `on_clone` hook; or if that is meant, add its name to `shared_generators`"
            )
    for cell in recipe.hooks.cells("validate"):
        await warmup.run(link, cell, "the `validate` hook")
