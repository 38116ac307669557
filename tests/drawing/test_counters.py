import numpy as np
from PIL import Image

from chainer_det.drawing.counters import draw_counters


def test_the_totals_of_close_counters_do_not_cover_each_other():
    def covered(*places):
        image = Image.new("RGB", (320, 200), "red")
        draw_counters(image, [(np.array([[x, 0], [x, 1]]), ["door", "person: 1"]) for x in places])
        return (np.asarray(image) != (255, 0, 0)).any(axis=2).sum()

    assert covered(100, 110) > 1.95 * covered(100)
