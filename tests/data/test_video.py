"""Video files and streams. OpenCV writes and reads the other side wherever it can."""

import contextlib
import threading
import time
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from chainer_det.data import video
from chainer_det.data.frames import public_name
from chainer_det.data.video import Video, VideoWriter
from chainer_det.errors import UserError
from tests.support import write


def grey(number):
    return np.full((32, 48, 3), 5 * number % 255, np.uint8)


def opencv_video(name, frames, codec="mp4v", rate=10):
    writer = cv2.VideoWriter(name, cv2.VideoWriter_fourcc(*codec), rate, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(np.ascontiguousarray(frame[..., ::-1]))
    writer.release()
    return Path(name)


def opencv_frames(path):
    capture = cv2.VideoCapture(str(path))
    while (frame := capture.read()[1]) is not None:
        yield frame[..., ::-1], capture.get(cv2.CAP_PROP_POS_MSEC) / 1000


def read(location, every=1):
    with Video(location, every) as opened:
        return list(opened)


@contextlib.contextmanager
def serving(respond):
    """Yields the URL of a server on loopback. `respond` gets each request and an end signal."""
    ended = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            with contextlib.suppress(ConnectionError):
                respond(self, ended)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://admin:secret@127.0.0.1:{server.server_port}/secret?key=secret"
        finally:
            ended.set()
            server.shutdown()


def camera(n_frames, pause=0.01, hangs=False):
    """Sends Motion JPEG, as network cameras do, and stops in the middle of a frame."""

    def respond(request, ended):
        request.send_response(200)
        request.send_header("Content-Type", "multipart/x-mixed-replace;boundary=frame")
        request.end_headers()
        for number in range(n_frames + 1):
            jpeg = cv2.imencode(".jpg", grey(number))[1].tobytes()
            head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(jpeg)
            request.wfile.write(head + (jpeg + b"\r\n" if number < n_frames else jpeg[:20]))
            if ended.wait(pause):
                return
        if hangs:
            ended.wait()

    return respond


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "mp4v"), ("a.avi", "MJPG"), ("a.mkv", "FFV1"), ("a.mts", "mpg2"), ("a.wmv", "WMV2")],
)
def test_frames_have_their_numbers_and_times(name, codec, caplog):
    path = opencv_video(name, [grey(i) for i in range(30)], codec, 25).rename(f"tcp:%d{name}")
    frames = read(path, every=4)
    assert [frame.number for frame in frames] == list(range(0, 30, 4)) and not caplog.text
    for frame in frames:
        assert frame.time == pytest.approx(frame.number / 25, abs=1e-3)
        assert frame.pixels.mean() == pytest.approx(5 * frame.number, abs=4)


def test_a_written_video_keeps_uneven_times_colours_and_odd_sizes(caplog):
    times, pixels = [0, 0.1, 0.15, 2, 2.1], np.full((33, 47, 3), (200, 40, 90), np.uint8)
    with VideoWriter(Path("a.mp4"), Fraction(10)) as writer:
        for seconds in times:
            writer.write(pixels, seconds)
    ours = [(frame.pixels, frame.time) for frame in read(Path("a.mp4"))]
    for frames in (ours, list(opencv_frames("a.mp4"))):
        assert [seconds for _, seconds in frames] == pytest.approx(times, abs=1e-3)
        assert all(shown.shape == (34, 48, 3) for shown, _ in frames)
    assert np.abs(ours[0][0] - pixels[0, 0].astype(int)).max() <= 4 and not caplog.text


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_a_phones_video_is_upright(degrees):
    pixels = grey(0)
    pixels[:16, :16] = 255
    with av.open("a.mp4", "w") as container:
        stream = container.add_stream("libx264", 10, width=48, height=32)
        stream.set_display_rotation(degrees)
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(pixels)), *stream.encode()])
    (frame,), ((expected, _),) = read(Path("a.mp4")), opencv_frames("a.mp4")
    assert frame.pixels[0, 0, 0] < 99
    np.testing.assert_array_equal(frame.pixels > 128, expected > 128)


@pytest.mark.parametrize(("name", "codec"), [("a.avi", "MJPG"), ("a.mkv", "FFV1")])
def test_a_file_that_is_cut_short_gives_its_frames_and_a_warning(name, codec, caplog):
    noise = np.random.default_rng(0).integers(0, 255, (40, 32, 48, 3), np.uint8)
    path = opencv_video(name, noise, codec)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert 10 < len(read(path)) < 25 and "of its 4.0 seconds could be read" in caplog.text


def test_a_playlist_that_poses_as_a_video_reads_no_other_file():
    opencv_video("private.avi", [grey(1)] * 3, "MJPG")
    with pytest.raises(UserError, match="not a video"):
        read(write("a.mp4", "ffconcat version 1.0\nfile private.avi\n"))


def test_a_live_source_drops_frames_for_a_slow_reader():
    with serving(camera(50)) as url, Video(url) as live:
        frames = [frame for frame in live if not time.sleep(0.08)]
    numbers, times = [frame.number for frame in frames], [frame.time for frame in frames]
    assert live.is_live and numbers[-1] == 49 and len(frames) + live.n_dropped == 50
    assert len(frames) < 40 and (np.diff(times) > 0).all()
    assert [round(frame.pixels.mean() / 5) for frame in frames] == numbers


def test_a_stream_that_falls_silent_ends(monkeypatch, caplog):
    monkeypatch.setattr(video, "SILENCE_SECONDS", 1.0)
    with serving(camera(30, 0, hangs=True)) as url:
        assert read(url)[-1].number == 29
    assert "broke off" in caplog.text and "secret" not in caplog.text


def test_a_file_behind_a_url_loses_no_frame():
    content = opencv_video("a.mkv", [grey(i) for i in range(20)], "FFV1").read_bytes()

    def respond(request, _):
        request.send_response(200)
        request.send_header("Content-Length", str(len(content)))
        request.end_headers()
        request.wfile.write(content)

    with serving(respond) as url, Video(url) as opened:
        assert [frame.number for frame in opened if not time.sleep(0.005)] == list(range(20))


def test_no_message_shows_a_password():
    refusing = serving(lambda request, _: request.send_error(401))
    with refusing as url, pytest.raises(UserError, match=r"^http://127.0.0.1:\d+: .*401") as raised:
        read(url)
    assert "secret" not in str(raised.value) and raised.value.__suppress_context__
    assert public_name("rtsp://me:a/b#c@d@camera:554/pwd=x") == "rtsp://camera:554"
