"""What is read from amdgpu's files, on folders laid out as the driver lays them out."""

import pytest

from tilepick.dispatcher.snapshot import Snapshot
from tilepick.kernels.device import Device, model_name
from tilepick.kernels.runtimes import amdgpu


@pytest.fixture
def card(tmp_path, monkeypatch):
    monkeypatch.setattr(amdgpu, "PCI_DEVICES", tmp_path)
    monkeypatch.setattr(amdgpu, "_SETTLE_S", 0.1)

    def make(bus_id="0000:0C:00.0", **files):
        for name, value in files.items():
            path = tmp_path / "0000:0c:00.0" / ("hwmon/hwmon3" if name.startswith("temp") else "") / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")
        return amdgpu.Card.at(bus_id)

    return make


@pytest.mark.parametrize(
    ("pci_id", "product"),
    [
        ("0x74a1", "AMD Instinct MI300X"),
        ("0x74b5", "AMD Instinct MI300X VF"),
        ("0x74a9", "AMD Instinct MI300X HF"),
        ("0x74a5", "AMD Instinct MI325X"),
        ("0x75b3", "AMD Instinct MI355X VF"),
    ],
)
def test_the_pci_id_gives_the_name_that_a_complete_driver_gave(card, pci_id, product):
    assert card(device=pci_id).model == card("0000:0c:00.5").model == model_name(product)


@pytest.mark.parametrize("product", ["", "AMD Radeon Graphics"])
def test_results_stored_under_no_name_still_serve(card, product):
    named = Device("gfx942", 304, card(device="0x74a1").model)
    assert Device("gfx942", 304, model_name(product)).name in Snapshot.tables_of(named)


def test_a_hidden_or_unknown_card_says_nothing(card):
    for each in (card(), card(device="0x744c")):
        assert (each.model, each.overheated(), each.stays_busy()) == (None, False, False)


def test_heat_is_judged_by_each_sensors_own_limit(card):
    assert not card(temp1_input=99000, temp2_input=90000, temp2_crit=100000, temp3_input=1, temp3_crit=0).overheated()
    assert card(temp3_input=94000, temp3_crit=94000).overheated()


def test_a_load_that_does_not_fall_is_a_neighbours(card):
    assert not card(gpu_busy_percent=3).stays_busy()
    assert card(gpu_busy_percent=100, current_compute_partition="SPX").stays_busy()
    assert not card(current_compute_partition="CPX").stays_busy()
