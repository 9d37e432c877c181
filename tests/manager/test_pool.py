"""Spares of the default image."""

from helpers import create, until, value
from warmcell.manager import pool


async def test_a_spare_warms_up_and_the_user_sees_nothing_of_it(open_manager, monkeypatch):
    monkeypatch.setattr(pool, "_QUIET_PERIOD", 0)
    look = """
        import matplotlib.pyplot as plt
        from warmcell_guest.python import hooks
        name = 'totals'
        [name in names for names in (hooks._namespace, globals())], plt.get_fignums()
    """
    async with open_manager(pool=1) as manager:
        await until(lambda: manager.pool.warm)
        assert await value((await create(manager)).kernel, look) == ([True, False], [])
