import json
import math
import os

import numpy as np
import pytest
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from matplotlib.image import imread

from lightning_stable_opt import GradNormMonitor
from lightning_stable_opt.cli import main
from lightning_stable_opt.plot.figure import draw
from lightning_stable_opt.plot.logs import latest_run
from tests.plugin.harness import Model, fit
from tests.plugin.spiky import Spiky, train


def log_a_run(logger, optimizer="stableadamw", **monitor):
    model = Model(optimizer)
    factors = {9: 1000.0, 12: math.inf}
    model.head.bias.register_hook(lambda grad: grad * factors.get(model.global_step, 1.0))
    return fit(model, {}, [GradNormMonitor(**monitor)], logger=logger, log_every_n_steps=1)


@pytest.mark.parametrize("logger", [CSVLogger, TensorBoardLogger])
def test_a_run_is_drawn_with_its_own_numbers(logger, tmp_path, capsys):
    log_a_run(logger(tmp_path), per_layer=True, prefix="my/norms")
    assert main(["plot", str(tmp_path), "--output", str(tmp_path / "new" / "run.png")]) == 0
    assert "version_0" in capsys.readouterr().out
    assert imread(tmp_path / "new" / "run.png").std() > 0.05

    loss, norms, rms, _, _, layers = draw(latest_run(tmp_path), 2.3).axes
    assert [line.get_label() for line in loss.lines] == ["loss", "val_loss"]
    finite = [l2_norm if math.isfinite(l2_norm) else math.nan for _, l2_norm in log_a_run(False).norms]
    assert list(norms.lines[0].get_ydata()) == pytest.approx(finite, nan_ok=True)
    assert list(norms.lines[-1].get_xdata()) == [12]
    assert [segment[0, 0] for segment in rms.collections[-1].get_segments()] == [9, 12]
    assert layers.collections[0].get_array().shape == (7, 14)


@pytest.mark.parametrize(
    ("per_layer", "names", "guilty"),
    [
        (True, ["head", "embed", "blocks.0.0", "blocks.1.0", "blocks.2.0", "blocks.3"], 3),
        (1, ["head", "embed", "blocks"], 2),
    ],
)
def test_a_fault_between_rows_stands_out_in_the_map(per_layer, names, guilty, tmp_path):
    model = Spiky(faults={15: ("blocks.1.0", 100)})
    train(model, [GradNormMonitor(per_layer=per_layer)], logger=CSVLogger(tmp_path))
    loss, *_, layers = draw(latest_run(tmp_path), 2.3).axes
    assert "step 15, batch 15 of epoch 0, layer 'blocks.1.0'" in loss.get_title("left")
    assert dict(zip(layers.get_yticks(), texts(layers), strict=True)) == dict(enumerate(names))
    mesh, rings = layers.collections
    assert np.argwhere(mesh.get_array() > 3).tolist() == [[guilty, 2]]
    assert mesh.get_coordinates()[0, 2:4, 0].tolist() == [13.5, 20.5]
    assert rings.get_offsets().tolist() == [[15, guilty]]


def texts(axis):
    return [label.get_text() for label in axis.get_yticklabels()]


def write_table(folder, columns):
    rows = [
        ["step", *columns],
        *([step, *row] for step, row in enumerate(zip(*columns.values(), strict=True))),
    ]
    (folder / "metrics.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


def test_one_cell_of_a_long_run_of_a_deep_model_is_kept_and_its_layer_labelled(tmp_path):
    layers = {f"g/layers/model.net.h{number}/l2_norm": [number + 1.0] * 401 for number in range(320)}
    layers["g/layers/model.net.h101/l2_norm"][200] *= 50
    write_table(tmp_path, {"g/l2_norm": [1] * 401, **layers})
    spike = {"step": 200, "batch_idx": 0, "epoch": 0, "rank": 0, "layer": "model.net.h101"}
    (tmp_path / "spikes.jsonl").write_text(json.dumps(spike))
    axis = draw(latest_run(tmp_path), 2.3).axes[-1]
    cells = axis.collections[0].get_array()
    assert cells.shape == (160, 134) and np.argwhere(cells > 1).tolist() == [[50, 66]]
    assert axis.get_ylabel() == "Layers of model.net" and {"h0", "h101"} < set(texts(axis))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "values",
    [
        [2, 1, 2, 1.7e308, -1.7e308, math.inf, math.nan, 5e-324, 0, 1, 2, 1, -900],
        [1.7e308] * 3,
        [math.nan] * 3,
        [0],
    ],
    ids=["mixed", "huge", "nan", "zero"],
)
def test_any_value_and_any_name_is_drawn(values, tmp_path):
    keys = ["l2_norm", "rms_max", "trust_ratio_min", "weight_norm", "layers/$^$/l2_norm"]
    write_table(tmp_path, {"_loss$^$": values} | {f"g/{key}": values for key in keys})
    spike = {"step": 0, "batch_idx": 0, "epoch": 0, "rank": 1, "layer": "$^$", "loss": "nan", "norm": 1e308}
    (tmp_path / "spikes.jsonl").write_text(json.dumps(spike))
    assert main(["plot", str(tmp_path), "--output", str(tmp_path / "run.png")]) == 0
    assert max(map(abs, draw(latest_run(tmp_path), 2.3).axes[0].get_ylim())) < 1e4


@pytest.mark.parametrize("logger", [CSVLogger, TensorBoardLogger])
def test_half_written_files_give_what_is_whole_in_them(logger, tmp_path):
    log_a_run(logger(tmp_path), per_layer=True)
    whole = latest_run(tmp_path)
    files = {file: file.read_bytes() for file in whole.folder.iterdir()}
    for share in (0.7, 0.77, 0.84, 0.91, 0.98):
        for file, content in files.items():
            file.write_bytes(content[: int(share * len(content))])
        run = latest_run(tmp_path)
        assert run.spikes == whole.spikes[:1] and len(run.series["loss"]) >= 8
        for key, series in run.series.items():
            assert series == pytest.approx({step: whole.series[key][step] for step in series}, nan_ok=True)
    assert main(["plot", str(tmp_path), "--output", str(tmp_path / "run.png")]) == 0


TABLE = "g/l2_norm,step,train_loss\r\n9.5e-05,4,1.5\r\n0.125,9,\r\n75.5,1400,6.5\r\n"
SEMICOLONS = TABLE.replace(",", ";").replace(".", ",")


@pytest.mark.parametrize(
    "content",
    [
        SEMICOLONS,
        "sep=;\r\n" + SEMICOLONS,
        "Run 3, every step\r\n;;\r\n" + SEMICOLONS + ";;\r\nTotal;;8\r\n",
        TABLE.replace(",", "\t").encode("utf-16"),
        TABLE.replace(",", ", ").encode("utf-8-sig"),
        "".join('"' + line.replace(";", '","') + '"\r' for line in SEMICOLONS.split()),
        TABLE.rstrip(),
        TABLE + "3.5,14",
    ],
    ids=lambda _: "",
)
def test_a_table_that_a_spreadsheet_saved_gives_the_same_numbers(content, tmp_path):
    (tmp_path / "metrics.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    expected = {"g/l2_norm": {4: 9.5e-05, 9: 0.125, 1400: 75.5}, "train_loss": {4: 1.5, 1400: 6.5}}
    assert latest_run(tmp_path).series == expected


def test_a_step_that_is_half_written_replaces_no_earlier_one(tmp_path):
    (tmp_path / "metrics.csv").write_text("g/l2_norm,step\n1.0,4\n2.0,39\n3.0,4")
    assert latest_run(tmp_path).series == {"g/l2_norm": {4: 1, 39: 2}}


def test_the_latest_run_with_norms_is_chosen_and_panels_follow_its_optimizer(tmp_path):
    loggers = [CSVLogger(tmp_path, version=number) for number in range(3)]
    log_a_run(loggers[0])
    log_a_run(loggers[1], "lars")
    fit(Model(), logger=loggers[2], log_every_n_steps=1)
    for number, logger in enumerate(loggers):
        os.utime(f"{logger.log_dir}/metrics.csv", (number, number))
    run = latest_run(tmp_path)
    assert run.folder.name == "version_1"
    panels = [axis.get_ylabel() for axis in draw(run, 2.3).axes]
    assert panels == ["Loss", "Gradient norm", "Trust ratio", "Update ratio", "Weight norm"]


@pytest.mark.parametrize(
    ("content", "folder", "output", "message"),
    [
        (None, "absent", "x.png", "does not exist"),
        (None, ".", "x.png", "no metrics.csv"),
        ("step,loss\n0,1\n", ".", "x.png", "no gradient norms"),
        ("Schritt,g/l2_norm\n0,1\n", ".", "x.png", "a column named step"),
        ("step;g/l2_norm\n1.400;0,5\n", ".", "x.png", "'1.400' in the column step"),
        ('step,g/l2_norm\n1,0.5\n2,"1,234"\n', ".", "x.png", "'1,234' in the column g/l2_norm"),
        ("\x00\xff not a table", ".", "x.png", "error:"),
        ("step,g/l2_norm\n0,1\n1,", ".", "x.docx", "cannot write"),
    ],
)
def test_bad_input_gets_a_message(content, folder, output, message, tmp_path, capsys):
    if content is not None:
        (tmp_path / "metrics.csv").write_text(content, "latin-1")
    assert main(["plot", str(tmp_path / folder), "--output", str(tmp_path / output)]) == 1
    assert message in capsys.readouterr().err
