import pytest

import minidl as md
from minidl import extend
from minidl.core.settings import current_scope
from tests.tuning.fakes import NONE, Fake, FakeDevice


@pytest.mark.parametrize("name", ["cpu", "cuda:3", "My Device"])
def test_a_device_cannot_take_a_built_in_or_odd_name(name):
    with pytest.raises(md.MinidlError, match=name):
        extend.register_device(extend.HostDevice(name, "", "", []))


def test_a_registered_solver_goes_first_and_can_be_named_in_an_allow_list():
    device = FakeDevice()
    assert device.pick().engine == "cudnn"
    extend.register_solver(device, Fake(NONE, engine="own"))
    assert device.pick().engine == "own"
    with md.settings(engines={"own": []}):
        assert device.pick(engines=current_scope().settings.engines).engine == "cudnn"
    with pytest.raises(md.MinidlError, match="instance of Solver"):
        extend.register_solver(device, Fake)
