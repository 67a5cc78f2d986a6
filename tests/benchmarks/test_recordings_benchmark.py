from importlib import import_module


def test_it_prints_a_row_for_speech_and_for_video(monkeypatch, capsys):
    recordings = import_module("benchmarks.recordings")
    monkeypatch.setattr(recordings, "WORKERS", 0)
    monkeypatch.setattr(recordings, "_TUNED", {})
    monkeypatch.setattr(recordings, "_VIDEO_FRAMES", 20)
    recordings.main(["resampled", "consecutive", "--scale=0", "--epochs=1"])
    output = capsys.readouterr().out
    assert "| Speech, WAV at 22 kHz | " in output and "| Video, 16 consecutive frames | " in output
