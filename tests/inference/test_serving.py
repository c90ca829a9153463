"""The policy server, as a robot's client meets it."""

import threading
from contextlib import closing
from http.client import HTTPConnection

import msgpack
import numpy as np
import pytest
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from support.robots import LIMIT, RefusalError, Robot, listening, packed
from support.worlds import ACTION, STATE, pictures, random_world
from websockets.exceptions import ConnectionClosedError, InvalidStatus

from robomill.cli.serve import KEY_VARIABLE, api_key, bound, exposure
from robomill.inference.served_policy import ServedPolicy
from robomill.utils.errors import RobomillError

KEYS = ["observation/image=camera 0", "images/wrist=camera 1", f"joints,gripper={STATE}"]
FRONT, WRIST = pictures(2, 24)
REQUEST = {
    "observation/image": FRONT,
    "images": {"wrist": WRIST.transpose(2, 0, 1)},
    "joints": np.array([0.25], ">f4"),
    "gripper": np.float32(-0.5),
    "prompt": "unread",
}


def health(port):
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", "/healthz")
        return connection.getresponse().status


@pytest.fixture(scope="module")
def model():
    return random_world(views=2, relative=True, tasks={"forecast": 0, "policy": 1})


@pytest.fixture(scope="module")
def port(model):
    with listening(ServedPolicy(model, KEYS, fps=15)) as port:
        yield port


def test_a_robots_own_keys_give_the_models_actions(model, port, capsys):
    expected = model.predict({"camera 0": FRONT, "camera 1": WRIST, STATE: [0.25, -0.5]}, seed=7)
    with Robot(port) as robot:
        first, second = (robot.infer(REQUEST | {"seed": seed}) for seed in (7, np.int32(7)))
    for reply in (first, second):
        np.testing.assert_equal(reply["limited"]["asked"], expected[ACTION])
    assert list(first["server_timing"]) == ["infer_ms"]
    assert second["server_timing"]["prev_total_ms"] > first["server_timing"]["infer_ms"] > 0
    assert capsys.readouterr().out.count("does not read: prompt.") == 1
    facts = robot.metadata
    assert (facts["action_horizon"], facts["action_dim"], facts["fps"]) == (4, 2, 15)
    assert facts["inputs"] == {
        "camera 0": {"keys": ["observation/image"], "dtype": "uint8", "shape": [16, 16, 3]},
        "camera 1": {"keys": ["images/wrist"], "dtype": "uint8", "shape": [16, 16, 3]},
        STATE: {"keys": ["joints", "gripper"], "dtype": "float", "shape": [2]},
    }


def test_noise_differs_between_requests_and_a_reply_names_its_seed(port):
    with Robot(port) as robot:
        one, other = robot.infer(REQUEST), robot.infer(REQUEST)
        again = robot.infer(REQUEST | {"seed": one["seed"]})
    assert (one["limited"]["asked"] != other["limited"]["asked"]).all()
    np.testing.assert_equal(again["actions"], one["actions"])


def test_a_joined_column_is_taken_whole_or_in_parts():
    model = random_world(relative=True, tasks={"forecast": 0, "policy": 1})
    model.processor.samples.joined[STATE] = ["arm", "hand"]
    expected = model.predict({"camera 0": FRONT, STATE: [0.25, -0.5]})[ACTION]
    for keys, entries in [
        ([], {STATE: [0.25, -0.5]}),
        ([], {"arm": [0.25], "hand": -0.5}),
        (["grip=hand"], {"arm": 0.25, "grip": -0.5, STATE: [9, 9]}),
        ([f"all={STATE}"], {"all": [0.25, -0.5], "arm": 9, "hand": 9}),
    ]:
        reply = ServedPolicy(model, keys, limits=None).answer(
            {"camera 0": FRONT, "seed": 0} | entries
        )
        np.testing.assert_equal(reply["actions"], expected)
    with pytest.raises(RobomillError, match=r"has no 'state'.*--key CLIENT_KEY=state"):
        ServedPolicy(model).answer({"camera 0": FRONT})


def lying(**changes):
    entries = packed(FRONT) | {key.encode(): value for key, value in changes.items()}
    return REQUEST | {"observation/image": entries}


BAD_REQUESTS = {
    "text frame": "hello",
    "no valid msgpack: Unpack failed": msgpack.packb(REQUEST, default=packed)[:-9],
    "no valid msgpack: FormatError": b"\xc1",
    "no valid msgpack: StackError": b"\x91" * 5000,
    "no valid msgpack: 4294967295 exceeds": b"\xdd\xff\xff\xff\xff",
    "no valid msgpack: int is not allowed": {1: 2},
    "more than 65,536 values": {"x": [[0] * 1000] * 70},
    "is no map": [1],
    "longer than 256": b"\x81\xa1k" * 400 + b"\x00",
    "not printable": {"\x1b[2J": 0},
    "'images/wrist' twice": REQUEST | {"images/wrist": WRIST},
    "takes 30,000,000,000 bytes, and its data has 1,728": lying(shape=[10**5, 10**5, 3]),
    "takes 3 bytes": lying(shape=[1, 1, 3]),
    "its shape is no list": lying(shape=[-1, 24, 3]),
    "is no array: ": lying(shape=[0, 2**62, 2**62], data=b""),
    "its data is str": lying(data="text"),
    "has the dtype '.O'": lying(dtype="|O"),
    "has the dtype '<c8'": lying(dtype="<c8"),
    "has the dtype 'u1,O'": lying(dtype="u1,O"),
    r"is uint8 \(0, 24, 3\)": lying(shape=[0, 24, 3], data=b""),
    "is float64": REQUEST | {"observation/image": FRONT / 255},
    "is bytes. Send a picture": REQUEST | {"observation/image": b"\xff\xd8"},
    "has no 'observation/image'. It has: front": {"front": FRONT},
    "joints is no array of numbers": REQUEST | {"joints": [[1], [1, 2]]},
    "cannot be joined from joints": REQUEST | {"joints": np.zeros((2, 2))},
    "state has 3 channels, and the model reads 2": REQUEST | {"joints": [1, 2]},
    "not all values are finite": REQUEST | {"gripper": float("nan")},
    "delay needs under_way": REQUEST | {"delay": 2},
    r"under_way is \(3,\)": REQUEST | {"under_way": [1, 2, 3]},
    "previous_action must be 2 finite": REQUEST | {"previous_action": [0, float("nan")]},
    "rate 'fast' is no number": REQUEST | {"rate": "fast"},
    "seed is float": REQUEST | {"seed": 0.5},
    "no whole number of 64 bits": REQUEST | {"seed": 2**63},
}


@pytest.mark.parametrize("message", BAD_REQUESTS)
def test_a_bad_request_gets_its_cause_and_others_are_served_on(port, message):
    with Robot(port) as robot, Robot(port) as bystander:
        with pytest.raises(RefusalError, match=message):
            robot.infer(BAD_REQUESTS[message])
        with pytest.raises(ConnectionClosedError, match="received 1011"):
            robot.receive()
        assert bystander.infer(REQUEST)["actions"].shape == (4, 2)


def test_a_large_request_is_refused_by_its_header_alone(port):
    with Robot(port) as robot:
        assert robot.metadata["max_request_bytes"] == LIMIT
        robot.socket.socket.sendall(b"\x82\xff" + (2**40).to_bytes(8) + bytes(4))
        with pytest.raises(ConnectionClosedError, match=f"1009.*limit of {LIMIT} bytes"):
            robot.receive()
    assert health(port) == 200


def test_the_model_has_one_thread_and_holds_up_no_ping_or_health_check(model, monkeypatch):
    threads, is_busy, may_end, predict = [], threading.Event(), threading.Event(), model.predict

    def held(observation, seed=0, **others):
        threads.append(threading.get_ident())
        if seed == 1:
            is_busy.set()
            assert may_end.wait(60)
            raise MemoryError("a secret path")
        return predict(observation, seed=seed, **others)

    monkeypatch.setattr(model, "predict", held)
    with listening(ServedPolicy(model, KEYS)) as port, Robot(port) as robot:
        assert len(threads) == 4
        robot.send(REQUEST | {"seed": 1})
        assert is_busy.wait(60)
        with Robot(port) as other:
            other.send(REQUEST)
            assert robot.socket.ping().wait(60) and other.socket.ping().wait(60)
            assert (health(port), len(threads)) == (200, 5)
            may_end.set()
            with pytest.raises(
                RefusalError, match=r"^The server failed with MemoryError. See its log.$"
            ):
                robot.receive()
            assert other.receive()["actions"].shape == (4, 2)
    assert len(set(threads)) == 1


def test_a_key_is_needed_for_all_but_the_health_check(model):
    with listening(ServedPolicy(model, KEYS), key="sesame") as port:
        for sent in ([], ["Api-Key sesam"], ["Bearer sesame"], ["Api-Key sesame", "Api-Key x"]):
            headers = [("Authorization", value) for value in sent]
            with pytest.raises(InvalidStatus, match="401"), Robot(port, additional_headers=headers):
                pass
        assert health(port) == 200
        with Robot(port, additional_headers={"Authorization": "Api-Key sesame"}) as robot:
            assert robot.infer(REQUEST)["actions"].any()


@pytest.mark.parametrize(
    ("host", "origin", "status"),
    [
        ("127.0.0.1:8000", "http://127.0.0.1:8000", 101),
        ("localhost:8000", "http://localhost:8000", 101),
        ("127.0.0.1:8000", "http://127.0.0.1:3000", 403),
        ("127.0.0.1:8000", "https://page.invalid", 403),
        ("127.0.0.1:8000", "null", 403),
        ("page.invalid:8000", "http://page.invalid:8000", 403),
    ],
)
def test_no_web_page_may_connect(port, host, origin, status):
    headers = {"Host": host, "Origin": origin, "Upgrade": "websocket", "Connection": "Upgrade"}
    headers |= {"Sec-WebSocket-Version": "13", "Sec-WebSocket-Key": "A" * 22 + "=="}
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", "/", headers=headers)
        assert connection.getresponse().status == status


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keys": ["image"]}, "write CLIENT=DATASET"),
        ({"keys": ["a=camera0"]}, "Did you mean camera 0"),
        ({"keys": ["a,b=camera 0"]}, "only a column can be joined"),
        ({"keys": ["a=state", "b=state"]}, "an earlier one gives state"),
        ({"prompt": "wave"}, "reads no text"),
    ],
)
def test_wrong_options_are_refused_at_the_start(model, options, message):
    with pytest.raises(RobomillError, match=message):
        ServedPolicy(model, **options)


def test_a_world_model_a_taken_port_and_an_empty_key_are_refused(port, monkeypatch):
    with pytest.raises(RobomillError, match="generates video, and no actions"):
        ServedPolicy(random_world())
    with pytest.raises(RobomillError, match=f"--port {port}: .*in use"):
        bound("127.0.0.1", port)
    monkeypatch.setenv(KEY_VARIABLE, "")
    with pytest.raises(RobomillError, match="is empty"):
        api_key()


def test_only_an_open_address_with_no_key_is_warned_of():
    assert KEY_VARIABLE in exposure("0.0.0.0", None)
    assert not any([exposure("0.0.0.0", "key"), exposure("127.0.0.1", None), exposure("::1", None)])


@pytest.mark.filterwarnings("ignore::DeprecationWarning:openpi_client")
def test_openpis_own_client_and_its_broker_are_served(model):
    observation = {"camera 0": FRONT, "camera 1": WRIST, STATE: [0.25, -0.5]}
    expected = ServedPolicy(model).answer(observation | {"seed": 7})
    with listening(ServedPolicy(model, KEYS, fps=15), key="sesame") as port:
        client = WebsocketClientPolicy("127.0.0.1", port, api_key="sesame")
        assert client.get_server_metadata()["action_horizon"] == 4
        np.testing.assert_equal(client.infer(REQUEST | {"seed": 7})["actions"], expected["actions"])
        broker = ActionChunkBroker(client, action_horizon=3)
        for row in (0, 1, 2, 0):
            step = broker.infer(REQUEST | {"seed": 7})
            np.testing.assert_equal(step["actions"], expected["actions"][row])
            np.testing.assert_equal(step["limited"]["speed"], expected["limited"]["speed"][row])
        with pytest.raises(RuntimeError, match="has no 'observation/image'"):
            client.infer({"front": FRONT})


def test_a_reply_continues_the_actions_under_way_and_says_what_was_limited(port):
    under_way = np.array([[0.3, -0.4], [9, -0.3], [0.5, -0.2]])
    with Robot(port) as robot:
        reply = robot.infer(REQUEST | {"under_way": under_way, "delay": 2})
    np.testing.assert_equal(reply["limited"]["asked"][:2], under_way[:2])
    assert reply["actions"][:2].tolist() == [[0.3, -0.4], [pytest.approx(1.75), -0.3]]
    assert reply["limited"]["speed"][:2].tolist() == [[False, False], [True, False]]
