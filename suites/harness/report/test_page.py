"""The HTML pages, in a real browser."""

import shutil

import pytest

from fixtures.defects.misses import missed_fusion
from fusecheck import cli
from fusecheck.report.diff import diff
from fusecheck.report.html import diff_page
from suites.harness.plans import fused, split, step

pytestmark = pytest.mark.starts_ranks


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    page, requests = browser.new_page(viewport={"width": 1300, "height": 900}), []
    page.on("request", lambda request: requests.append(request.url))

    def go(path):
        page.goto(path.as_uri())
        assert requests == [path.as_uri()], "the page is not self-contained"
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        return page

    yield go
    page.close()


def test_a_box_in_the_picture_opens_its_source_beside_its_code(h100, visit, tmp_path):
    h100.run(missed_fusion).save(tmp_path / "plan.json")
    cli.main(["explain", str(tmp_path / "plan.json"), "--html", str(tmp_path / "page.html")])
    page = visit(tmp_path / "page.html")
    assert page.locator("svg path.fixable").count() == 1
    assert "broadcast on" in page.locator(".miss").inner_text()
    source, code = page.locator("details.reduction pre").all()
    assert not code.is_visible()
    page.locator("svg .reduction").click()
    assert "a.sum(-1) * b" in source.inner_text() and "tl.sum" in code.inner_text()
    assert source.bounding_box()["x"] < code.bounding_box()["x"]
    colour = "node => getComputedStyle(node).color"
    assert code.locator(".k").first.evaluate(colour) != code.evaluate(colour)


def test_before_stands_beside_after_and_text_stays_text(visit, tmp_path):
    after, text = split(), '</pre></title><img src="x.png"><b id="injected">'
    after.workload = after.launches[1].code = after.launches[1].ops[0] = after.launches[0].size = (
        text
    )
    after.graphs[0].dataflow[0].source = text
    fused().save(tmp_path / "a.json")
    after.save(tmp_path / "b.json")
    cli.main(
        [
            "diff",
            *(str(tmp_path / name) for name in ("a.json", "b.json")),
            f"--html={tmp_path}/d.html",
        ]
    )
    page = visit(tmp_path / "d.html")
    left, right = (page.locator(side).bounding_box() for side in (".before", ".after"))
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
    assert page.locator("#injected, img").count() == 0
    assert text in page.locator(".after h2").inner_text()


def test_the_page_opens_with_the_change_and_folds_the_rest(visit, tmp_path):
    layers = [(f"op{at}@line{at}", 100) for at in range(300)]
    before = step(*layers, ("exp@loss", 500))
    after = step(*layers, ("tanh@cap exp@loss", 20000), peak=2 * 10**9)
    for side in (before, after):
        side.graphs.insert(0, step(("sin@elsewhere", 1)).graphs[0])
        side.ranks[0].step.events[0].graph = 1
    (tmp_path / "d.html").write_text(diff_page(diff(before, after)))
    page = visit(tmp_path / "d.html")
    assert "1.0 GB\t2.0 GB" in page.locator(".figures").inner_text()
    assert "model.py:301: cap" in page.locator(".change").first.inner_text()
    ends = [x.bounding_box()["x"] for x in page.locator(".timeline .end").all()]
    assert len(ends) == 2 and ends[0] < ends[1]
    marked = page.locator(".timeline rect.marked").last.bounding_box()
    assert marked["x"] + marked["width"] == pytest.approx(ends[1], abs=3)
    tops = [x.bounding_box()["y"] for x in page.locator(".memory polyline").all()]
    assert len(tops) == 2 and tops[1] < tops[0]
    assert page.locator(".after rect.box:visible").count() == 2
    assert page.locator(".after .changed:visible").bounding_box()["y"] < 1000
    page.locator(".after summary", has_text="1 unchanged graph").click()
    assert page.locator(".after rect.box:visible").count() == 3


def test_a_pytest_run_puts_failures_first_and_stock_beside_fixed(project, visit):
    project.makepyfile("""
        import pytest
        from fixtures.defects.shards import shard_norm_quant

        @pytest.mark.parametrize("scheduler", ["stock", "fixed"])
        def test_seam(fusion, scheduler):
            fusion.run(shard_norm_quant, scheduler=scheduler)
            assert scheduler == "stock", "on purpose"
    """)
    project.runpytest_subprocess("-n1", "--fusion-target=h100", "--fusion-html=run.html")
    page = visit(project.path / "run.html")
    assert page.locator("h1").inner_text() == "2 tests, 1 failed"
    first = page.locator("body > details").first
    assert "on purpose" in first.inner_text()
    assert first.locator(".before svg").is_visible() and first.locator(".after svg").is_visible()
