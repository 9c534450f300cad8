import json

from hypothesis import given
from hypothesis import strategies as st

from envlib import Batch, ScoredDataGroup
from envlib.packing import PackedGroup, pack_batch, to_json, unpack_batch


def rows(values):
    return st.lists(st.lists(values, max_size=5), max_size=3)


WHOLE = st.integers(-128, 128) | st.integers(-(2**63), 2**63 - 1)
REAL = st.floats(allow_nan=False, allow_infinity=False) | st.floats(-9, 0, width=32)
GROUPS = st.builds(
    ScoredDataGroup,
    tokens=rows(WHOLE),
    masks=rows(WHOLE),
    versions=st.none() | rows(WHOLE),
    inference_logprobs=st.none() | rows(REAL),
    scores=st.lists(REAL, max_size=3),
    messages=st.none() | st.lists(st.text(), max_size=2),
)


@given(st.lists(GROUPS, max_size=12))
def test_packing_changes_nothing(groups):
    bodies = [PackedGroup.of(group).to_bytes() for group in groups]
    head = Batch(step=1, outcomes=[], groups=[])
    assert unpack_batch(pack_batch(head, bodies)).groups == groups
    assert unpack_batch(pack_batch(head, [group.model_dump_json() for group in groups])).groups == groups
    for group, body in zip(groups, bodies, strict=True):
        packed = PackedGroup.read(body)
        assert json.loads(to_json(packed.fields())) == json.loads(group.model_dump_json())
        assert packed.oldest_version() == group.oldest_version()
