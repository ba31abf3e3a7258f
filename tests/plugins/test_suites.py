"""Each conformance suite passes a sound plugin, and says what is wrong with a faulty one."""

import inspect
import random
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from hookspecs import EngineError, StepPlan
from hookspecs.testing import FakeEngine, FakeScheduler, Server, load_plugin, random_prompt
from hookspecs.testing.suites import (
    CommandSuite,
    ConnectorSuite,
    DrafterSuite,
    GenerateSuite,
    LogitsSuite,
    MiddlewareSuite,
    ModelSuite,
    PolicySuite,
    PoolerSuite,
    RouteSuite,
    WorkerSuite,
)
from hookspecs.testing.suites.base import SMALL
from hookspecs.testing.suites.invariance import _one_by_one
from support import oracle
from support.rig import Rig

pytestmark = pytest.mark.usefixtures("samples")


class Faults:
    """The suite's own tests run on the plugin without a fault, and `catches` gives it one."""

    @pytest.fixture
    def options(self, fault):
        return {"fault": fault}

    @pytest.fixture
    def fault(self):
        return ""

    @pytest.fixture
    def catches(self, request, fault):
        def catches(test, reason, **given):
            method = getattr(self, f"test_{test}")
            wanted = inspect.signature(method).parameters.keys() - given
            arguments = {name: request.getfixturevalue(name) for name in wanted}
            with pytest.raises(AssertionError, match=reason):
                method(**arguments, **given)

        return catches


class ServerFaults(Faults):
    @pytest.fixture
    def server(self, serve, fault):
        server = serve(f"--plugins={self.plugin}", "--admin", "--kv-cache-tokens=1536")
        server.http.post("/fault", params={"fault": fault}).raise_for_status()
        return server


class TestPolicy(ServerFaults, PolicySuite):
    plugin = "faulty_policy"
    BURSTS = "every_plan_is_usable_through_bursts_and_aborts"
    SERVER = "a_server_follows_its_plans_and_answers_as_a_plain_one"

    @pytest.mark.parametrize(
        ("fault", "test", "reason"),
        [
            ("shortest first", "short_prompts_do_not_starve_a_long_one", "long prompt .* starves"),
            ("longest first", "long_prompts_do_not_starve_a_short_one", "short prompt .* starves"),
            ("prompts first", "prompts_do_not_starve_a_stream", "a stream .* starves"),
            ("streams first", "streams_do_not_starve_a_prompt", "endless streams starves"),
            ("idles", BURSTS, "the plan runs nothing"),
            ("remembers the aborted", BURSTS, "may hold only view.prefills"),
            ("halves", BURSTS, "chunk_token_limit is 256.0"),
            ("prefills once", "a_stream_that_was_parked_resumes", "the plan runs nothing"),
            ("idles", SERVER, "the host replaced a plan"),
            ("biases", SERVER, "outputs differ"),
            ("observes badly", SERVER, "faulty_policy failed in observe"),
        ],
    )
    def test_a_fault_is_caught(self, catches, test, reason):
        catches(test, reason)


class TestConnector(ServerFaults, ConnectorSuite):
    plugin = "faulty_connector"
    LOADED = "loaded_kv_gives_a_plain_server_s_outputs"
    FAILED = "a_failed_load_is_recomputed"

    @contextmanager
    def sabotage(self, server, options):
        server.http.post("/fault", params={"fault": "sabotage"}).raise_for_status()
        yield

    @pytest.mark.parametrize(
        ("fault", "test", "given", "reason"),
        [
            ("loads nothing", LOADED, {}, "nothing was loaded"),
            ("rounds", LOADED, {}, "outputs differ"),
            ("ignores the start", "a_load_completes_what_the_prefix_cache_has", {}, "differ"),
            ("ignores the salt", "another_tenant_loads_nothing", {}, "another cache_salt"),
            ("hides a failure", FAILED, {}, "after a failed load, the outputs differ"),
            ("hangs on a failure", FAILED, {}, "blocks have leaked"),
            ("awaits a reader", "aborts_leak_nothing", {"moment": "decoding"}, "have leaked"),
            ("expects a load", "aborts_leak_nothing", {"moment": "queued"}, "failed in forget"),
        ],
    )
    def test_a_fault_is_caught(self, catches, test, given, reason):
        self.patience_seconds = 2 if "leaked" in reason else self.patience_seconds
        catches(test, reason, **given)


class TestWorker(Faults, WorkerSuite):
    plugin = "faulty_worker"

    @pytest.mark.parametrize(
        ("fault", "last_hook", "reason"),
        [
            ("thread", "host_model_loaded", "leaves .*the thread poller"),
            ("process", "host_model_loaded", "leaves the child process"),
            ("descriptor", "host_model_loaded", "leaves the descriptor of /dev/null"),
            ("temporary file", "host_model_loaded", "leaves the file scratch"),
            ("local file", "host_model_loaded", "leaves the file dump.bin"),
            ("hangs", "host_model_loaded", "its clean-up hangs"),
            ("starts before init", "host_worker_prepare", "leaves .*the thread poller"),
            ("expects the model", "host_worker_init", "its clean-up raises AttributeError"),
        ],
    )
    def test_a_fault_is_caught(self, catches, last_hook, reason):
        self.patience_seconds = 0.1
        self.cleanup_seconds = 0.1 if "hangs" in reason else self.cleanup_seconds
        try:
            catches("nothing_is_left_when_the_worker_stops_after", reason, last_hook=last_hook)
        finally:
            leaks = load_plugin(self.plugin).leaks
            while leaks:
                leaks.pop()()


class TestGenerate(Faults, GenerateSuite):
    plugin = "faulty_wrapper"
    FINISH = "only_the_last_output_has_a_finish_reason"

    @pytest.mark.parametrize(
        ("fault", "test", "given", "reason"),
        [
            ("drops the finish", FINISH, {}, "ends without a finish_reason"),
            ("finishes early", FINISH, {}, "goes on after the finish"),
            ("swallows", "the_engine_s_errors_reach_the_client", {"error": EngineError()}, "swall"),
            ("detaches", "a_client_that_leaves_aborts_its_request", {}, "runs on after its client"),
        ],
    )
    def test_a_fault_is_caught(self, catches, test, given, reason):
        self.patience_seconds = 1 if "runs on" in reason else self.patience_seconds
        catches(test, reason, **given)


class TestRoute(ServerFaults, RouteSuite):
    plugin, path = "faulty_http", "/continue"

    @pytest.fixture
    def body(self):
        return {"text": "a"}

    @pytest.mark.parametrize(
        ("fault", "test", "reason"),
        [
            ("trusts its body", "a_bad_body_is_the_client_s_fault", "causes .*TypeError"),
            ("stays", "a_client_that_disconnects_aborts_its_request", "runs on after"),
        ],
    )
    def test_a_fault_is_caught(self, catches, test, reason):
        self.patience_seconds = 0.5
        catches(test, reason)


class TestMiddleware(ServerFaults, MiddlewareSuite):
    plugin = "faulty_http"

    @pytest.mark.parametrize(
        ("fault", "test", "reason"),
        [
            ("buffers", "a_stream_is_not_held_back", "buffers streams"),
            ("deaf", "a_client_that_disconnects_aborts_its_request", "runs on after"),
        ],
    )
    def test_a_fault_is_caught(self, catches, test, reason):
        self.patience_seconds = 0.5
        catches(test, reason)


class TestLogits(LogitsSuite):
    plugin = "bender"

    @pytest.fixture(scope="class")
    @classmethod
    def fields(cls):
        return {"bend": "count"}

    def test_a_processor_with_a_memory_is_caught(self, server):
        fields = {"bend": "remember"}
        with pytest.raises(AssertionError, match="depends on the batch"):
            self.test_a_batch_changes_no_bit(server, fields, _one_by_one(server, fields))

    def test_a_processor_that_does_nothing_is_caught(self, server, expected):
        with pytest.raises(AssertionError, match="changed no reply"):
            self.test_it_changes_a_reply(server, {"bend": "not at all"}, expected)


@pytest.mark.slow
class TestPooler(Faults, PoolerSuite):
    plugin = "probe"

    @pytest.fixture(scope="class")
    @classmethod
    def options(cls):
        return {}

    @pytest.fixture(autouse=True)
    def use_fault(self, fault):
        self.query = {"fault": fault}

    def pool(self, server, prompt):
        return server.http.post("/probe", json=prompt, params=self.query).raise_for_status().json()

    @pytest.mark.parametrize(
        ("fault", "test", "reason"),
        [
            ("ignore", "the_result_depends_on_the_prompt", "the same result"),
            ("remember", "a_batch_changes_no_bit", "depends on the batch"),
            ("remember", "a_repeat_changes_no_bit", "depends on earlier requests"),
        ],
    )
    def test_a_fault_is_caught(self, catches, test, reason):
        catches(test, reason)


@pytest.mark.slow
class TestDrafter(ServerFaults, DrafterSuite):
    plugin = "faulty_drafter"

    @pytest.mark.parametrize(
        ("fault", "test", "reason"),
        [
            ("silent", "some_of_its_guesses_are_accepted", "none of its guesses"),
            ("forgets a batch", "it_never_fails_and_changes_no_bit", "malformed drafts"),
            ("shares salts", "it_learns_nothing_from_another_cache_salt", "another tenant"),
        ],
    )
    def test_a_fault_is_caught(self, catches, test, reason):
        catches(test, reason)


class TestModel(ModelSuite):
    plugin = "copycat"

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, tiny_checkpoint, tmp_path_factory):
        return copycat(tiny_checkpoint(), tmp_path_factory.mktemp("sound"))

    @pytest.fixture(scope="class")
    @classmethod
    def reference(cls, tiny_checkpoint):
        return oracle.reference(tiny_checkpoint())

    def test_a_sum_across_rows_is_caught(self, tiny_checkpoint, tmp_path, reference):
        with Server(copycat(tiny_checkpoint(), tmp_path, fault="mixes rows"), *SMALL) as server:
            with pytest.raises(AssertionError, match="differs from transformers"):
                self.test_its_logprobs_match_transformers(server, reference, 40)
            with pytest.raises(AssertionError, match="depends on the batch"):
                self.test_a_batch_changes_no_bit(server, {}, _one_by_one(server, {}))

    def test_a_model_that_other_code_runs_is_caught(self):
        with pytest.raises(AssertionError, match="other code ran the model"):
            self._require_own("the family from plugin transformers_fallback, plugins copycat")


def copycat(llama, folder, **changes):
    shutil.copytree(llama, folder, dirs_exist_ok=True)
    oracle.edit_config(folder, model_type="copycat", **changes)
    return folder


class TestCommand(CommandSuite):
    plugin, command = "greeter", "greet"

    @pytest.mark.parametrize(
        ("command", "test", "reason"),
        [
            ("careless", "it_has_a_help_text", "gives no help"),
            ("careless", "it_refuses_an_unknown_flag", "ignores an unknown flag"),
            ("unimportable", "host_lists_it", "lacks a claim or a docstring"),
            ("unclaimed", "host_lists_it", "lacks a claim or a docstring"),
        ],
    )
    def test_a_fault_is_caught(self, command, test, reason):
        self.command = command
        with pytest.raises(AssertionError, match=reason):
            getattr(self, f"test_{test}")()


@pytest.mark.parametrize("seed", range(10))
def test_the_fake_scheduler_runs_the_steps_of_the_real_one(seed):
    def planner():
        rng = random.Random(seed)

        def plan(view):
            limits = ("prefill_token_limit", "max_prefills", "chunk_token_limit")
            return StepPlan(
                run_decodes=not view.begun or rng.random() < 0.7,
                prefill_order=rng.sample(list(view.prefills), len(view.prefills) // 2),
                **{name: rng.choice([None, 1, 2, 7]) for name in limits},
            )

        return plan

    def content(report):
        counts = report.decode_tokens, report.decode_context, report.prefill_tokens
        return report.kind, report.contended, report.prefill_starts, *counts

    real = Rig(blocks=512, plan=planner(), enable_prefix_caching=False)
    policy = SimpleNamespace(plan=planner(), observe=lambda report: None)
    fake = FakeScheduler(policy, FakeEngine(max_num_seqs=4, max_num_batched_tokens=16))
    for number in range(12):
        length, fields = 1 + 7 * number % 30, {"max_tokens": number % 6}
        real.add(random_prompt(length, number), **fields)
        fake.add(length, **fields)
    while real.core.num_active:
        assert content(fake.step()) == content(real.step())
        if fake.decoding and len(fake.reports) % 5 == 0:
            real.core.scheduler.remove(sequence := real.core.scheduler.decoding[0])
            real.core.scheduler.add(sequence)
            fake.remove(request := fake.decoding[0])
            fake.put_back(request)
    assert not fake.prefills + fake.decoding


def test_on_neither_scheduler_does_a_prompt_pass_one_that_has_no_room():
    real = Rig(blocks=8, plan=lambda view: StepPlan(chunk_token_limit=4))
    fake = FakeScheduler(real, FakeEngine(max_num_batched_tokens=16))
    for number, length in enumerate([20, 20, 4]):
        real.add(random_prompt(length, number))
        fake.add(length).blocked = number == 1
    assert fake.step().prefill_tokens == real.step().prefill_tokens == {"0": 4}


@pytest.mark.parametrize(
    ("flags", "gpus", "authorization"),
    [("--api-key=k", "", "Bearer k"), ("--device auto", "0", None)],
)
def test_a_test_s_server_sees_no_gpu_unasked_and_gets_its_key(
    monkeypatch, flags, gpus, authorization
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    stand_in = 'echo "Serving on [$CUDA_VISIBLE_DEVICES] at http://127.0.0.1"; exec sleep 60'
    with Server("model", *flags.split(), prefix=["sh", "-c", stand_in]) as server:
        assert f"[{gpus}]" in server.log
        assert server.http.headers.get("Authorization") == authorization
