"""The four forms of output, from the installed command."""

import csv
import json
import os
import pty
import shutil
import subprocess

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from dsw_agent.profiling.manifest import Manifest, Segment
from dsw_agent.report import names
from report.exports import EPOCH, Export, Phase, sample, stream, train
from report.jobs import BF16, repeat
from support.tools import DSW_AGENT, cli

MARKUP = "\"'><img src=x onerror=alert(1)></script>[bold]{{ 7 * 7 }}"
FORMULA = "=HYPERLINK(A1)"
ESCAPE = "clear\x1b[2J\nscreen"
RATES = {MARKUP: (80, 10), FORMULA: (40, 20), ESCAPE: (20, 5)}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Two segments of one second with two between them. Every kernel gets slower."""
    folder = tmp_path_factory.mktemp("run")
    random = np.random.default_rng(2)
    for number, lengths in enumerate([(40_000, 50_000), (60_000, 70_000)]):
        launches = stream(random, list(RATES), 10**8, lengths_ns=lengths)
        with Export(folder / f"{number}.sqlite", started=EPOCH + 3 * number, seconds=1) as export:
            export.gpu(0)
            export.kernels(*launches)
            export.metrics(0, *sample(random, [launches], RATES, 10**8))
            export.nvtx(MARKUP, 0, [5, None])
    return folder


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    """The runs `new` and `old`. A step takes 40 ms in the old one, of which it waits 30."""
    folder = tmp_path_factory.mktemp("training")
    for name, wait in (("old", 30), ("new", 10)):
        (folder / name).mkdir()
        with Export(folder / name / "segment-001.sqlite") as export:
            train(export, 20, {FORMULA: Phase(wait), MARKUP: Phase(10, ("gemm",))})
        Manifest(
            profiler="nsys",
            profiler_version="2026.1",
            note=f"{name} 数据 {ESCAPE}",
            command=["python", "train.py", "--token=a secret"],
            host="dsw-7",
            gpus=["H100", "H100"],
            state="finished",
            exit_code=3,
            started=EPOCH,
            segments=[Segment(index=1, report="segment-001.sqlite", started=EPOCH, status="ok")],
        ).save(folder / name)
    return folder


def test_the_answers_fit_on_one_screen_and_say_which_run_it_is(training):
    lines = cli("report", "old", cwd=training).stdout.splitlines()
    assert len(lines) <= 40
    assert lines[1] == "Run old: host dsw-7, 2 x H100, nsys 2026.1, exit code 3"
    assert lines[2] == r"Note: old 数据 clear\x1b[2J\nscreen"
    assert lines[5].startswith("1. The GPU is idle 75% of the time")
    assert lines[-3].endswith("--kill yes python train.py '--token=a secret'")


def test_csv_gives_ranges_in_an_encoding_that_cannot_hold_all_text(tmp_path):
    with Export(tmp_path / "a.sqlite") as export:
        export.nvtx([FORMULA, "数据"], [0, 1], [9, 5])
    result = cli(
        "report", tmp_path, "--csv", "ranges", env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    rows = list(csv.DictReader(result.stdout.splitlines()))
    assert [row["path"] for row in rows] == [f"'{FORMULA}", rf"'{FORMULA} > \u6570\u636e"]
    assert rows[0]["sm_active_percent"] == ""


def test_json_has_the_promised_fields_and_the_exact_names(run):
    report = json.loads(cli("report", run, "--json").stdout)
    assert report["format"] == 1
    assert {"warnings", "cuda_api", "nvtx", "osrt", "graphs", "memory"} <= report.keys()
    assert {row["name"] for row in report["kernels"]} == RATES.keys()
    timing = "name count total_ns mean_ns median_ns min_ns max_ns stddev_ns"
    assert " ".join(report["kernels"][0]) == timing
    assert " ".join(report["dram"][0]) == (
        "name gpu count total_ns launches_sampled concurrent_share sampled_read_percent "
        "sampled_write_percent fitted_read_percent fitted_write_percent "
        "fitted_read_bytes_per_second fitted_write_bytes_per_second fit_reliable fit_problem "
        "peak_bytes_per_second fitted_sm_percent fitted_tensor_percent limited_by"
    )


def test_a_file_name_that_is_not_utf8_can_stand_in_json(run, tmp_path):
    shutil.copy(run / "0.sqlite", tmp_path / os.fsdecode(b"\xff.sqlite"))
    (segment,) = json.loads(cli("report", ".", "--json", cwd=tmp_path).stdout)["segments"]
    assert segment["report"] == r"\udcff.sqlite"


@pytest.mark.parametrize("table", ["kernels", "dram", "drift"])
def test_names_stay_text_in_csv(run, table):
    rows = csv.DictReader(cli("report", run, "--csv", table).stdout.splitlines())
    assert {row["name"] for row in rows} == {MARKUP, f"'{FORMULA}", r"clear\x1b[2J\nscreen"}


def test_an_empty_csv_table_has_its_header_and_says_so(run):
    result = cli("report", run, "--csv", "memory")
    assert result.stdout == "name,count,total_ns,mean_ns,median_ns,min_ns,max_ns,stddev_ns,bytes\n"
    assert "no rows for the table memory" in result.stderr


def test_tables_go_to_standard_output_with_names_as_text(run):
    result = cli("report", run, "--tables")
    assert result.stdout.startswith("2 segments from nsys: 2s of 4s recorded (50.0%)\n")
    long_tables = result.stdout.partition("\nKernels\n")[2]
    assert long_tables.count(MARKUP) == 4  # kernels, DRAM, drift and NVTX
    assert "\x1b" not in result.stdout + result.stderr
    assert "not counted" in result.stderr


def test_a_narrow_terminal_keeps_the_names_and_shows_progress(run):
    screen, terminal = pty.openpty()
    environment = os.environ | {"COLUMNS": "80", "TERM": "xterm"}
    shown = b""
    with subprocess.Popen(
        [DSW_AGENT, "report", ".", "--tables"],
        cwd=run,
        env=environment,
        stdout=terminal,
        stderr=terminal,
    ):
        os.close(terminal)
        with pytest.raises(OSError, match="Input/output"):  # how a terminal's output ends
            while True:
                shown += os.read(screen, 65536)
    os.close(screen)
    assert shown.partition(b"with ncu")[2].partition(b"YOUR_COMMAND")[2].count(b"=HYPERLINK") == 3
    assert b"1.sqlite (2 of 2)" in shown
    assert b"Median" in shown and b"Std dev" not in shown


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("void at::native::<unnamed>::fill<c10::Half, (int)4>(T1, f(int))", "fill<Half, 4>"),
        (
            "void cutlass::Kernel2<cutlass_80_simt_sgemm_128x64_8x5_nn_align1>(T1::Params)",
            "cutlass_80_simt_sgemm_128x64_8x5_nn_align1",
        ),
        (
            "void at::native::vectorized_elementwise_kernel<(int)4, at::native::BinaryFunctor<"
            "float, float, at::native::MulFunctor<float>>, std::array<char *, 3ul>>(int, T2, T3)",
            "elementwise MulFunctor<float>",
        ),
        ("_ZN7cutlass13device_kernelINS_4gemm13GemmUniversalEEEvNT_", "cutlass gemm GemmUniversal"),
        ("ampere_sgemm_128x32_nn", "ampere_sgemm_128x32_nn"),
        ("(odd)", "(odd)"),
        ("unbalanced)", "unbalanced)"),
    ],
)
def test_short_names_keep_what_tells_kernels_apart(name, short):
    assert names.short_name(name) == short


def test_kernels_with_one_short_name_are_told_apart_in_a_table():
    kernels = ["void dpsk::dense::Gemm(int)", "void dpsk::grouped::Gemm(int)", "void add(int)"]
    assert names.short_names(kernels) == ["[dense] Gemm", "[grouped] Gemm", "add"]


@pytest.mark.parametrize("page", ["0.sqlite", "no/such/folder.html"])
def test_html_never_replaces_a_report_and_fails_before_the_work(run, page):
    before = (run / "0.sqlite").read_bytes()
    result = cli("report", "--html", run / page, run)
    assert result.returncode == 2
    assert "--html" in result.stderr and "reading" not in result.stderr
    assert (run / "0.sqlite").read_bytes() == before


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--window-size=1200,900"):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.mark.needs("chromium", "chromedriver")
def test_the_page_draws_its_charts_to_scale_and_keeps_names_as_text(run, tmp_path, browser):
    assert cli("report", run, "--html", tmp_path / "page.html").returncode == 0
    browser.get((tmp_path / "page.html").as_uri())

    def found(selector):
        return browser.find_elements(By.CSS_SELECTOR, selector)

    def shares(selector, whole):
        return [each.rect["width"] / found(whole)[0].rect["width"] for each in found(selector)]

    assert shares(".timeline div", ".timeline") == pytest.approx([0.25, 0.5, 0.25], abs=0.01)
    reads = shares("#bandwidth .bar.read", "#bandwidth .track")
    assert sorted(reads) == pytest.approx([0.2, 0.4, 0.8], abs=0.02)
    assert shares("#top-kernels .bar", "#top-kernels .track") == pytest.approx([1, 1, 1], abs=0.2)
    assert [line.rect["height"] > 20 for line in found(".slower polyline")] == [True] * 3

    assert found("img, script, [src], [href]") == []
    assert browser.get_log("browser") == []
    assert MARKUP in found("#warnings")[0].text
    assert MARKUP in [each.get_attribute("title") for each in found("#top-kernels .name")]
    found("#nvtx summary")[0].click()
    found("#nvtx td summary")[0].click()
    assert found("#nvtx td code")[0].text == f":{MARKUP}"

    browser.set_window_size(500, 900)
    assert browser.execute_script("return document.body.scrollWidth <= innerWidth")
    browser.set_window_size(1200, 900)


@pytest.mark.needs("chromium", "chromedriver")
def test_the_page_draws_the_answers_and_holds_no_arguments(training, tmp_path, browser):
    page = tmp_path / "page.html"
    assert cli("report", "new", "--against", "old", "--html", page, cwd=training).returncode == 0
    browser.get(page.as_uri())

    def one(selector):
        return browser.find_element(By.CSS_SELECTOR, selector)

    def width(selector):
        return one(selector).rect["width"]

    assert "secret" not in page.read_text() and one("pre").text.endswith("YOUR_COMMAND")
    assert "host dsw-7" in one("header").text and "数据" in one("header").text
    assert one("#findings code").text == FORMULA
    assert "mean step is faster" in one(".verdict").text
    ratios = [
        width("#range-changes .bar.after") / width("#range-changes .bar.before"),
        width("#gpus .bar.idle") / width("#gpus .track"),
        width("#ranges .bar.compute") / width("#ranges .bar.cpu"),
    ]
    assert ratios == pytest.approx([1 / 3, 0.5, 0.49], abs=0.02)
    assert len(browser.find_elements(By.CSS_SELECTOR, "#steps .dot")) == 19
    assert browser.find_elements(By.CSS_SELECTOR, "img, script, [src], [href]") == []


@pytest.mark.needs("chromium", "chromedriver")
def test_the_page_draws_the_old_step_above_the_new_one_on_one_scale(tmp_path, browser):
    def play(name, load_us):
        def body(job, number):
            with job.range(f"step {number}"):
                with job.range(f"data {MARKUP}"):
                    job.cpu(load_us * (3 if number == 7 else 1))
                job.train()

        return repeat(12, body).nsys(tmp_path / name)

    runs = play("new.sqlite", 6270), "--against", play("old.sqlite", 31_270)
    assert cli("report", *runs, "--html", tmp_path / "page.html").returncode == 0
    browser.get((tmp_path / "page.html").as_uri())
    old, new, slowest = (
        browser.find_element(By.CSS_SELECTOR, f"#{key}-step b.range").rect
        for key in ("old", "typical", "slowest")
    )
    assert new["width"] / old["width"] == pytest.approx(0.5, abs=0.01)
    assert new["x"] == old["x"] < slowest["x"] and old["y"] < new["y"]
    assert "step 7, 37.5 ms" in browser.find_element(By.ID, "slowest-step").text
    pieces = browser.find_elements(By.CSS_SELECTOR, "#old-step b")
    tips = {(each.get_attribute("class"), each.get_attribute("title")) for each in pieces}
    assert {("idle", "idle: waiting for input, 31.3 ms"), ("matmul", f"{BF16}, 1.4 ms")} <= tips
    assert any(tip.startswith(f"data {MARKUP[:12]}") for _, tip in tips)
    assert browser.find_elements(By.CSS_SELECTOR, "img, script, [src], [href]") == []


def test_the_page_stays_small_however_many_kernels_and_long_names_there_are(tmp_path):
    names = tuple(f"{'<&' * 3000}{chr(97 + n % 26)}{chr(97 + n // 26)}" for n in range(300))
    with Export(tmp_path / "a.sqlite") as export:
        train(export, 4, {"work": Phase(100, names, launches=30_000, busy=0.5)}, jitter=0.2)
    runs = tmp_path / "a.sqlite", "--against", tmp_path / "a.sqlite"
    assert cli("report", *runs, "--html", tmp_path / "page.html").returncode == 0
    assert "slowest-step" in (page := (tmp_path / "page.html").read_text()) and len(page) < 3e6
