"""Spares of the default image."""

from helpers import create, until, value
from warmcell.fleet import pool


async def test_a_spare_warms_up_and_the_user_sees_nothing_of_it(open_fleet, monkeypatch):
    monkeypatch.setattr(pool, "_LULL", 0)
    look = """
        import matplotlib.pyplot as plt, warmcell_guest.hooks
        name = 'totals'
        [name in names for names in (warmcell_guest.hooks._namespace, globals())], plt.get_fignums()
    """
    async with open_fleet(pool=1) as fleet:
        await until(lambda: fleet.pool.warm)
        assert await value((await create(fleet)).kernel, look) == ([True, False], [])
