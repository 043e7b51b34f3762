"""When growth in the batches of a first fit begins to count toward a scan of the full heap."""

import pytest
from support.synthetic import build_step_counts

from fitprobe.recording.snapshot_policy import SnapshotPolicy
from fitprobe.tracefile.schema import Sample
from fitprobe.tracefile.steps import Step
from fitprobe.units import GB, MB


def find_first_growing_batch(epoch_count=10, batches_per_epoch=1000, headroom_bytes=8 * GB, earlier_batch_count=0):
    def build_sample(batch):
        steps = build_step_counts({Step.BATCH: earlier_batch_count + batch, Step.EPOCH: batch // batches_per_epoch})
        return Sample(batch, batch, None, {key: count for key, count in steps.items() if count}, batch * 10 * MB)

    policy = SnapshotPolicy(headroom_bytes=headroom_bytes)
    policy.observe_sample(build_sample(0))
    policy.fit_warm_up.begin_fit(build_sample(0), epoch_count)
    for batch in range(1, 100):
        policy.observe_sample(build_sample(batch))
        if policy.growth_stats.net_bytes:
            assert not policy.growth_stats.is_warm_up
            return batch
    return None


@pytest.mark.parametrize(
    ("options", "expected_batch"),
    [
        pytest.param({}, 65, id="long epoch"),
        pytest.param({"batches_per_epoch": 20}, 20, id="short epoch"),
        pytest.param({"headroom_bytes": 400 * MB}, 10, id="little memory"),
        pytest.param({"epoch_count": 4}, 1, id="few epochs"),
        pytest.param({"earlier_batch_count": 5}, 1, id="later fit"),
    ],
)
def test_warm_up_ends_while_a_diagnosis_is_still_possible(options, expected_batch):
    assert find_first_growing_batch(**options) == expected_batch
