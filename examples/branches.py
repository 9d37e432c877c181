"""Try three ideas at once from one state."""

import asyncio

from warmcell import AsyncSandbox


async def attempt(box: AsyncSandbox, idea: str) -> None:
    async with await box.fork() as branch:
        run = await branch.run(f"df = {idea}; len(df)")
        print(f"{idea} leaves {run.text} rows")


async def main() -> None:
    async with AsyncSandbox() as box:
        await box.run("import pandas as pd; df = pd.DataFrame({'n': range(100)})")
        ideas = ("df.head(10)", "df[df.n % 3 == 0]", "df.sample(frac=0.5)")
        await asyncio.gather(*(attempt(box, idea) for idea in ideas))
        print(f"the original still has {(await box.run('len(df)')).text} rows")


asyncio.run(main())
