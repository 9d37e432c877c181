"""What every contender runs. Each cell imports what it needs, so a peer's start includes its imports."""

FIRST = "import pandas as pd, matplotlib.pyplot as plt; 1 + 1"

CHART = """
import numpy as np, pandas as pd, matplotlib.pyplot as plt
sales = pd.DataFrame({"shop": np.arange(1000) % 10, "amount": np.arange(1000.0)})
sales.groupby("shop")["amount"].sum().plot.bar();
"""

PANDAS_WORK = """
import numpy as np, pandas as pd
random = np.random.default_rng(0)
rows = pd.DataFrame({"key": random.integers(0, 5000, 500_000), "value": random.random(500_000)})
totals = rows.groupby("key")["value"].agg(["sum", "std"]).reset_index()
joined = rows.merge(totals).sort_values("value")
joined["value"].rolling(50).median().sum() + joined["key"].map(lambda key: key % 7).sum()
"""
