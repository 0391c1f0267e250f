import numpy as np
import pytest

import pulmo_ray
from tests.support import read_csv, toy_cohort

pytestmark = pytest.mark.accept


def test_on_noise_the_reported_auc_is_a_half_and_the_best_rows_is_not(cluster, tmp_path):
    reported, best = [], []
    for seed in range(8):
        store, labels = toy_cohort(root := tmp_path / str(seed), patients=60, width=32, signal=0, seed=seed)
        space = ["learning_rate=0.0001,0.001,0.01,0.03,0.1", "batch=2,8"]
        options = {
            "aggregator": ["mean", "dsmil"],
            "space": space,
            "epochs": 2,
            "folds": 3,
            "seed": seed,
            "permutations": 100,
        }
        board = pulmo_ray.sweep(store, labels=labels, target="label", out=root / "out", **options).table
        assert len(board) == 20
        reported.append(read_csv(root / "out/metrics.csv")["value"][0])
        best.append(board["test"].max())
    print(f"reported {np.mean(reported):.3f} (SD {np.std(reported, ddof=1):.3f}), best row {np.mean(best):.3f}")
    assert abs(np.mean(reported) - 0.5) < 0.05 < np.mean(best) - 0.5
