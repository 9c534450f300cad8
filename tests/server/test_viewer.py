"""The viewer, in a real browser. Chromium is found on PATH, or as DISTAFF_TEST_BROWSER."""

import contextlib
import json
import os
import re
import shutil
import tarfile

import httpx
import pytest
import yaml
from playwright.sync_api import expect, sync_playwright

from envlib import DistaffError, Episode, ScoredDataGroup
from envlib.runtime.pretrained import encode
from envlib.storage.files import write_text
from envlib.storage.held_out import Header, save_evaluation
from envlib.storage.journal import open_journal
from envlib.types.episode import merge_calls
from envlib.types.serialization import SerializedGroup
from server.viewer.app import Viewer
from server.viewer.curves import Curves
from tests.server.rollouts.test_ledger import opened
from tests.support import ROOT, completion, serving, tiny_tokenizer, wait_until

HOSTILE = '<script>document.title="owned"</script><img src=x onerror=document.title="owned">'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
TOKENIZER = tiny_tokenizer()


def episode(reward, *turns, version=0):
    calls = []
    for asked, said in turns:
        reply = encode(TOKENIZER, said)
        call = completion(encode(TOKENIZER, asked), reply, version, [-0.5 * n for n in range(len(reply))])
        calls.append(([{"role": "user", "content": asked}, {"role": "assistant", "content": said}], call))
    return Episode(reward=reward, traces=merge_calls(calls))


def post(ledger, *episodes, **fields):
    group = ScoredDataGroup.from_episodes(episodes, 1.0).model_copy(update=fields)
    group.env, group.key = "toy", str(ledger.tickets("toy")[0])
    ledger.add(SerializedGroup.of(group))
    ledger.admit()


def end_step(ledger, folder, step):
    ledger.lease(step), ledger.commit(step), ledger.publish(step, evaluate=False), ledger.admit()
    line = {
        "step": step,
        "format": 1,
        "train/toy/reward": step / 4,
        "eval/toy/reward": 0.5,
        "train/logprob_gap": 1e-6,
    }
    with (folder / "metrics.jsonl").open("a") as file:
        file.write(json.dumps(line | {"train/episode_tokens": 9, "train/tokens_per_second": 1200}) + "\n")


@contextlib.contextmanager
def viewing(*paths):
    viewers = [Viewer(path) for path in paths]
    with serving(viewers[0].app(viewers[1:])) as url:
        wait_until(lambda: all(viewer.index.caught_up for viewer in viewers))
        yield url
    for viewer in viewers:
        viewer.run.close()


def new_run(folder, model, lines=(), **config):
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    write_metrics(folder, lines)
    return opened(folder / "rollouts.db", model=model, vocab_size=999)


def write_metrics(folder, lines):
    write_text(folder / "metrics.jsonl", "".join(json.dumps(line | {"format": 1}) + "\n" for line in lines))


def keep_evaluation(folder, step, replies, digests="ab"):
    """Saves one reply and reward for each task, and returns the line that the trainer would log."""
    metrics = {"reward": sum(reward for _, reward in replies) / len(replies)}
    episodes = [
        {
            "id": place,
            "place": place,
            "sample": 0,
            "reward": reward,
            "chats": {"": chat(digests[place], text)},
        }
        for place, (text, reward) in enumerate(replies)
    ]
    header = Header(env="toy", step=step, metrics=metrics, task_digests=list(digests), episodes=len(replies))
    save_evaluation(folder, header, episodes)
    return {"step": step, "eval/toy/reward": metrics["reward"], "time/eval": 1}


def chat(question, reply):
    return [{"role": "user", "content": f"question {question}"}, {"role": "assistant", "content": reply}]


def point_at(page, chart, share):
    """Moves the pointer to a share of a chart's width, and returns the chart's readout."""
    figure = page.locator("figure", has=page.locator(".title", has_text=re.compile(f"^{re.escape(chart)}")))
    expect(figure.locator(".scatterlayer .trace").first).to_be_attached()
    box = figure.locator(".nsewdrag").bounding_box()
    page.mouse.move(box["x"] + share * box["width"], box["y"] + box["height"] / 2)
    return figure.locator(".readout")


@pytest.fixture
def ledger(tmp_path, tiny_folder):
    ledger = opened(tmp_path / "rollouts.db", model=tiny_folder, vocab_size=999)
    post(ledger, episode(1, ("same", "a")), episode(1, ("same", "b")))
    post(
        ledger,
        episode(0.2, (HOSTILE, HOSTILE)),
        episode(0, (HOSTILE, "naïve 糸")),
        Episode(error=f"E: {HOSTILE}"),
    )
    notes = [("read one", "the fox is brown"), ("read two", "the dog is brown")]
    post(ledger, episode(1, *notes), episode(0.5, ("read one", "nothing")))
    end_step(ledger, tmp_path, 1)
    return ledger


@pytest.fixture(scope="module")
def browser():
    names = [os.environ.get("DISTAFF_TEST_BROWSER", "chromium"), "chromium-browser", "google-chrome"]
    if (path := next(filter(None, map(shutil.which, names)), None)) is None:
        pytest.skip("needs Chromium on PATH, or DISTAFF_TEST_BROWSER")
    expect.set_options(timeout=60_000)
    with sync_playwright() as runner, runner.chromium.launch(executable_path=path, args=QUIET) as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Fails the test on a script error, a breach of the content security policy, or a request elsewhere."""
    with browser.new_context(viewport={"width": 1280, "height": 1000}) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on(
            "request",
            lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url),
        )
        yield page
        assert not [fault for fault in faults if not re.search("net::ERR_|status of 4(09|10)", str(fault))]


def test_a_live_run_is_browsed_and_its_text_stays_text(page, ledger, tmp_path):
    with viewing(tmp_path) as url:
        page.goto(url)
        listed = page.locator("#groups button")
        expect(listed).to_have_count(3)
        expect(page.locator("figure")).to_have_count(5)
        expect(page.locator("#states")).to_have_text("2 sampling0 queued2 trained1 dropped: no signal")

        expect(page.locator(".card .reply")).to_have_text(["the dog is brown", "nothing"])
        expect(page.locator(".turn")).to_have_count(2)
        expect(page.locator(".changes del, .changes ins")).to_have_text(["fox", "dog"])
        assert "".join(page.locator(".turn").first.locator("mark").all_text_contents()) == "the fox is brown"
        for colouring, count in [("mask", 1), ("logprob", None), ("version", 1)]:
            page.select_option("#colouring", colouring)
            expect(page.locator("#episode")).to_have_class(f"as-{colouring}")
            colours = set(
                page.locator("mark").evaluate_all("all => all.map(m => getComputedStyle(m).backgroundColor)")
            )
            assert len(colours) == count if count else len(colours) > 2

        page.fill("#filter [name=text]", "NAÏVE")
        expect(listed).to_have_count(1)
        expect(page.locator(".card .reply")).to_have_text([HOSTILE, "naïve 糸"])
        expect(page.locator(".error")).to_contain_text(HOSTILE)
        expect(page.locator(".turn pre")).to_have_text(HOSTILE * 2)
        assert (page.locator("body script, img").count(), "owned" in page.title()) == (0, False)
        page.fill("#filter [name=text]", "")

        for reward in (0.7, 0.9):
            post(ledger, episode(reward, ("later", "x"), version=1), episode(0, ("later", "y"), version=1))
        end_step(ledger, tmp_path, 2)
        expect(listed).to_have_count(5)
        expect(page.locator("#about")).to_contain_text("step 2")
        page.fill("[name=first_step]", "2")
        page.fill("[name=least]", "0.4")
        expect(listed).to_have_count(1)
        expect(listed).to_contain_text("0.45")


def test_the_address_holds_the_place_and_the_keyboard_reaches_every_episode(page, ledger, tmp_path):
    with viewing(tmp_path) as url:
        page.goto(url)
        title, chosen = page.locator("h2"), page.locator(".card[aria-pressed=true] .reply")
        expect(chosen).to_have_text("the dog is brown")
        page.focus("#filter [name=order]")
        for key in ("Tab", "ArrowDown"):
            page.keyboard.press(key)
        expect(chosen).to_have_text(HOSTILE)
        page.keyboard.press("ArrowRight")
        expect(page.locator(".card:focus[aria-pressed=true]")).to_contain_text("naïve 糸")
        page.keyboard.press("Escape")
        page.keyboard.press("j")
        expect(page.locator("#groups :focus[aria-pressed=true]")).to_contain_text("same")
        page.go_back()
        expect(chosen).to_have_text("naïve 糸")

        page.keyboard.press("/")
        page.keyboard.type("read one")
        expect(page.locator("#groups button")).to_have_count(1)
        expect(title).to_contain_text("task 2")
        page.click(".card >> nth=1")
        page.select_option("#colouring", "logprob")
        page.reload()
        expect(page.locator(".as-logprob pre")).to_have_text("read onenothing")
        expect(page.locator("#filter [name=text]")).to_have_value("read one")
        expect(page.locator("#groups button")).to_have_count(1)
        page.goto(f"{url}/?state=no_signal&open=2&episode=1")  # a group that the filter leaves out
        expect(chosen).to_have_text("naïve 糸")


def test_runs_are_overlaid_and_their_values_read_smoothed_and_zoomed(page, tmp_path, tiny_folder):
    for name, rate, scale in [("a", 0.1, 1), ("b", 0.2, 2)]:
        lines = [{"step": n, "train/toy/reward": scale * n, HOSTILE: n % 2} for n in range(1, 5)]
        lines += [{"step": n, HOSTILE: n % 2} for n in range(5, 1001)]
        config = {"trainer": {"learning_rate": rate, "steps": 9}, "api": {"port": scale}}
        new_run(tmp_path / name / "run", tiny_folder, lines, env=[{"shaping": {"x": scale}}], **config)
    with viewing(tmp_path / "a/run", tmp_path / "b/run") as url:
        page.goto(f"{url}/?from=0&to=4")
        expect(page.locator("tr")).to_have_text(
            ["a/runb/run", "trainer.learning_rate0.10.2", "env.shaping.x12"]
        )
        expect(point_at(page, "Reward", 0.74)).to_have_text("step 3a/run 3b/run 6")
        page.fill("#smoothing", "0.5")
        expect(page.locator(".scatterlayer .trace")).to_have_count(4)
        page.focus(".plot")
        for key in ("Home", "ArrowRight"):
            page.keyboard.press(key)
        expect(page.locator(".readout")).to_have_text("step 2a/run 2 smoothed 1.667b/run 4 smoothed 3.333")

        page.fill("#smoothing", "0")
        page.select_option("#metric", HOSTILE)
        page.click("#all-steps")
        expect(page.locator("figure").last.locator(".legend b")).to_have_text(["0.5", "0.5"])
        expect(page.locator("figure").last.locator(".xtick").last).to_have_text("1000")
        expect(point_at(page, HOSTILE[:8], 0.4)).to_contain_text("a/run 0.5 mean of up to 2 values")
        page.mouse.down()
        point_at(page, HOSTILE[:8], 0.6)
        page.mouse.up()
        expect(page).to_have_url(re.compile(r"from=\d+&to=\d+"))
        page.reload()
        expect(point_at(page, HOSTILE[:8], 0.5)).to_have_text(re.compile(r"^step \d+a/run [01]b/run [01]$"))
        page.mouse.down(), page.mouse.up()
        expect(page.locator("[name=first_step]")).to_have_value(re.compile(r"^(49|50)\d$"))
        assert (page.locator("body script, img").count(), "owned" in page.title()) == (0, False)


def test_held_out_replies_are_side_by_side_until_a_resume_loses_their_step(page, tmp_path, tiny_folder):
    new_run(run := tmp_path / "run", tiny_folder)
    first = keep_evaluation(run, 0, [("right", 1), (HOSTILE, 0)])
    last = keep_evaluation(run, 4, [("right", 1), ("<think>hm</think>learnt", 1)])
    write_metrics(run, [first, last | {"step": 5, "eval/staleness": 1}])
    with viewing(run) as url:
        page.goto(url)
        page.click("#held-out")
        page.select_option("#held-out-filter [name=order]", "gain")
        expect(page.locator("#groups b")).to_have_text(["0 → 1", "1 → 1"])
        page.reload()
        expect(page.locator("#shared .text")).to_have_text("question b")
        expect(page.locator("#sides h3")).to_have_text(["Before step 0", "After step 5"])
        expect(page.locator("#sides .content")).to_have_text([HOSTILE, "learnt"])
        expect(page.locator("#after .reasoning")).to_have_text("hm")
        write_metrics(run, [first])
        expect(page.locator("#group")).to_contain_text("is no longer there")


def test_evaluations_are_paired_by_their_tasks_across_runs_and_commands(tmp_path, tiny_folder):
    new_run(one := tmp_path / "one", tiny_folder), new_run(two := tmp_path / "two", tiny_folder)
    write_metrics(one, [keep_evaluation(one, 0, [("x", 0), ("y", 1)])])
    stale = keep_evaluation(two, 0, [("x", 0)]) | {"eval/toy/reward": 0.5}
    write_metrics(two, [stale])
    settings = {"env": "toy", "distaff_inputs": {"data": {"evaluated": ["b", "c"]}}}
    with open_journal(two / (name := "evaluations/step_000003/toy.jsonl"), settings) as journal:
        for place, digest in enumerate("bc"):
            journal.add({"id": place, "place": place, "reward": 0.25, "messages": chat(digest, "z\ud83d")})
    pair = {"before": "0:held_out/step_000000/toy.jsonl", "after": f"1:{name}"}
    with viewing(one, two) as url, httpx.Client(base_url=f"{url}/api") as http:
        assert [one["id"] for one in http.get("runs/1/summary").json()["evaluations"]] == [name]
        result = http.get("held-out", params=pair).json()
        assert [task["before"] for task in result["tasks"]] == [1, None]
        assert (result["better"], result["worse"], result["unpaired"]) == (0, 1, 1)
        assert [task["id"] for task in http.get("held-out", params=pair | {"text": "Y"}).json()["tasks"]] == [
            0
        ]
        task = http.get("held-out/0", params=pair).json()
        assert [task[side][0]["chats"][""] for side in pair] == [chat("b", "y"), chat("b", "z\ufffd")]
        for other in ("1:config.yaml", f"2:{name}"):
            assert http.get("held-out", params=pair | {"after": other}).status_code == 404


def test_parts_players_turn_rewards_calls_and_reasoning_are_shown(page, tmp_path, tiny_folder):
    ledger = new_run(run := tmp_path / "run", tiny_folder)
    reply = '<think>add them</think><tool_call>{"name": "add", "arguments": {"a": "<b>"}}</tool_call>'
    turns = [[(2, 0.5), (len(encode(TOKENIZER, reply)) - 2, -1)]]
    post(ledger, episode(1, ("other", "x")), player="black")
    post(ledger, episode(1.5, ("sum", reply)), player="white", parts=[{"correct": 2}], turns=turns)
    with viewing(run) as url:
        page.goto(url)
        expect(page.locator("h2")).to_contain_text("player white")
        expect(page.locator(".card .parts")).to_have_text(["correct +2", "turns +0.5, -1"])
        expect(page.locator(".chat .reasoning, .chat .call")).to_have_text(["add them", 'add {"a": "<b>"}'])
        page.select_option("#colouring", "mask")
        expect(page.locator("pre > mark:nth-child(2) + .parts")).to_have_text("turn reward +0.5")
        page.select_option("[name=player]", "black")
        expect(page.locator(".card .reply")).to_have_text(["x"])


def test_a_replaced_run_is_announced_and_never_mixed_with_the_next(page, tmp_path, tiny_folder):
    run = tmp_path / "run"
    old = new_run(run, tiny_folder, [{"step": 7, "train/old/reward": 1}])
    for _ in range(2):
        post(old, episode(1, ("old", "old reply")), episode(0, ("old", "no")))
    old.close()
    with viewing(run) as url:
        page.goto(f"{url}/?open=1&text=old")
        expect(page.locator(".turn")).to_contain_text("old reply")
        shutil.rmtree(run)
        expect(page.locator("#notice")).to_contain_text("has been deleted")
        expect(page.locator("#groups button, .card, figure")).to_have_count(0)

        # A supervised run takes the name. Its rows have a score, which means nothing.
        (run := tmp_path / "next").mkdir()
        row = ScoredDataGroup(tokens=[[5, 6]], masks=[[-100, 6]], scores=[1], messages=[chat("new", "")])
        (run / "sft.jsonl").write_text(row.model_dump_json() + "\n")
        write_metrics(run, [{"step": 1, "train/loss": 2, "train/epoch": 1}])
        run.rename(tmp_path / "run")
        expect(page.locator("#groups button")).to_have_text(["row 1question new"])
        expect(page.locator(".card .facts")).to_have_text("1 token")
        expect(page.locator("figure .title")).to_have_text(["Loss"])
        expect(page.locator("[name=least]")).to_be_hidden()
        expect(page.locator("#replaced")).to_contain_text("The folder of run was deleted or replaced")


@pytest.mark.parametrize("kind", ["emptied folder", "overwritten dump"])
def test_a_run_that_is_replaced_between_two_requests_is_noticed(tmp_path, tiny_folder, kind):
    def write(text):
        if kind == "overwritten dump":
            group = ScoredDataGroup.from_episodes([episode(1, (text, text))], 1.0)
            (tmp_path / "dump").write_text(group.model_dump_json() + "\n")
            return tmp_path / "dump"
        for path in tmp_path.iterdir():
            path.unlink()
        with contextlib.closing(
            opened(tmp_path / "rollouts.db", model=tiny_folder, vocab_size=999)
        ) as ledger:
            post(ledger, episode(1, (text, text)))
        return tmp_path

    with viewing(write("old")) as url:
        before = httpx.get(f"{url}/api/groups/1")
        write("new")
        wait_until(lambda: [g["preview"] for g in httpx.get(f"{url}/api/groups").json()["groups"]] == ["new"])
        after = httpx.get(f"{url}/api/groups/1")
    assert before.json()["prompt"] != after.json()["prompt"]
    assert before.headers["X-Distaff-Generations"] != after.headers["X-Distaff-Generations"]


def test_with_a_token_the_browser_can_give_it_as_a_password(browser, ledger, tmp_path, monkeypatch):
    monkeypatch.setenv("DISTAFF_TOKEN", token := "a-token-for-every-process")
    credentials = {"username": "any", "password": token}
    with viewing(tmp_path) as url, browser.new_page(http_credentials=credentials) as own:
        assert httpx.get(f"{url}/api/summary").status_code == 401
        own.goto(url)
        expect(own.locator("#groups button")).to_have_count(3)


def test_the_filters_pick_what_a_plain_scan_would(ledger, tmp_path):
    with viewing(tmp_path) as url:
        for wanted, keys in [
            ({"env": "toy", "order": "best"}, "021"),
            ({"env": "other"}, ""),
            ({"state": "no_signal"}, "0"),
            ({"last_step": 0}, ""),
            ({"most": 0.75, "order": "oldest"}, "12"),
            ({"text": "%"}, ""),
            ({"text": "E: <script>"}, "1"),
            ({"page": 1}, ""),
        ]:
            found = httpx.get(f"{url}/api/groups", params=wanted).json()["groups"]
            assert "".join(group["key"] for group in found) == keys, wanted
        assert httpx.get(f"{url}/api/groups/99").status_code == 404
        assert httpx.get(f"{url}/api/summary", headers={"Origin": "https://example.org"}).status_code == 403


@pytest.mark.parametrize("name", ["full", "plain.jsonl"])
def test_a_run_and_a_dump_of_the_first_release_open_and_are_left_as_they_are(tmp_path, monkeypatch, name):
    with tarfile.open(ROOT / "tests/samples/store-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    before = (tmp_path / "full/rollouts.db").read_bytes()
    with viewing(tmp_path / name) as url:
        newest = httpx.get(f"{url}/api/groups").json()["groups"][0]
        outline = httpx.get(f"{url}/api/groups/{newest['id']}", timeout=60).json()
    assert ([one["reward"] for one in outline["episodes"]], "<start>user\ntask" in outline["prompt"]) == (
        newest["rewards"],
        True,
    )
    assert (tmp_path / "full/rollouts.db").read_bytes() == before


@pytest.mark.parametrize(
    ("name", "message"), [(".", "has no rollouts.db"), ("absent", "no file"), ("notes", "line 1")]
)
def test_another_path_is_refused_by_name(tmp_path, name, message):
    (tmp_path / "notes").write_text("hello\n")
    with pytest.raises(DistaffError, match=message):
        Viewer(tmp_path / name)


def test_a_long_curve_is_averaged():
    curves = Curves()
    curves.add({"step": step, "format": 1, "reward": step % 2} for step in range(1200))
    curves.add([{"step": 1199, "format": 1, "reward": 1, "held out": 3}])
    assert curves.points() == {"reward": [(step, 0.5) for step in range(1, 1200, 2)], "held out": [(1199, 3)]}
