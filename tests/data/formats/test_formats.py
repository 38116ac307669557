"""One small dataset in every format and spelling, and each kind of mistake."""

import json
import time
from pathlib import Path

import numpy as np
import pytest
from chainercv.utils import assert_is_bbox_dataset
from hypothesis import given
from hypothesis import strategies as st

from chainer_det.data import COCO, CSV, VOC, YOLO, DeepFashion, EpicKitchens
from chainer_det.data.validation.cleaning import SIZE_ZERO
from chainer_det.errors import UserError
from tests.support import blank_image, write

# Images of 100x80. Each box is a class, x_min, y_min, x_max and y_max.
TRUTH = {
    "a": [("cat", 10, 20, 50, 60), ("犬", 5.5, 8, 30, 40.25)],
    "b": [("犬", 0, 0, 100, 80)],
    "c": [],
}
ROWS = [(f"{image}.jpg", *box) for image, boxes in TRUTH.items() for box in boxes]


@pytest.fixture(autouse=True)
def images(in_scratch_folder):
    for name in TRUTH:
        blank_image(f"d/images/{name}.jpg")


def contents(dataset):
    records = (dataset.record(i) for i in range(len(dataset)))
    return {
        Path(record.file).stem: [
            (dataset.label_names[label], *np.round(box[[1, 0, 3, 2]].astype(float), 3).tolist())
            for box, label in zip(record.bbox, record.label)
        ]
        for record in records
    }


def problems(dataset):
    return {problem.kind: problem.count for problem in dataset.verify()}


def xml(boxes, head="<size><width>100</width><height>80</height></size>", extra=""):
    objects = "".join(
        f"<object><name>{name}</name>{extra}\n<bndbox><xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin>"
        f"<xmax>{x1 + 1}</xmax><ymax>{y1 + 1}</ymax></bndbox></object>\n"
        for name, x0, y0, x1, y1 in boxes
    )
    return f"<annotation>{head}\n{objects}</annotation>"


def write_voc(folder="d/Annotations", encode=str.encode, **options):
    Path(folder).mkdir(exist_ok=True)
    for name, boxes in TRUTH.items():
        Path(folder, f"{name}.xml").write_bytes(encode(xml(boxes, **options)))


def coco(image_ids=(0, 1, 2), category_ids=(0, 7)):
    ids, categories = dict(zip(TRUTH, image_ids)), dict(zip(("cat", "犬"), category_ids))
    return {
        "images": [
            dict(id=id, file_name=f"images\\{n}.jpg", width=100, height=80) for n, id in ids.items()
        ],
        "categories": [dict(id=id, name=name) for name, id in categories.items()],
        "annotations": [
            dict(
                id=0,
                image_id=ids[file[0]],
                category_id=categories[name],
                bbox=[x0, y0, x1 - x0, y1 - y0],
            )
            for file, name, x0, y0, x1, y1 in ROWS
        ],
    }


def read_coco(content, encoding="utf-8", **options):
    Path("d/all.json").write_bytes(json.dumps(content, ensure_ascii=False).encode(encoding))
    return COCO("d/all.json", **options)


def write_yolo(folder="d/labels"):
    write(f"{folder}/a.txt", "0 0.3 0.5 0.4 0.5\r\n\n1 0.055 0.1 0.3 0.1 0.2 0.503125\n")
    write(f"{folder}/b.txt", "1\t.5\t.5\t1\t1")


def table(template, header="", empty="c.jpg,,,,,"):
    rows = [
        template.format(
            f=f,
            c=c,
            x0=x0,
            y0=y0,
            x1=x1,
            y1=y1,
            w=x1 - x0,
            h=y1 - y0,
            cx=(x0 + x1) / 2,
            cy=(y0 + y1) / 2,
        )
        for f, c, x0, y0, x1, y1 in ROWS
    ]
    return "\n".join([*header.splitlines(), *rows, empty]) + "\n"


PLAIN_CSV = table("{f},{x0},{y0},{x1},{y1},{c}", "image,xmin,ymin,xmax,ymax,label")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"folder": "d/images"},
        {"head": ""},
        {"head": "<size><width>0</width><height>0</height></size><filename>b.jpg</filename>"},
        {"extra": "<part><name>ear</name><bndbox><xmin>1</xmin></bndbox></part><difficult/>"},
        {"encode": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")},
        {"encode": lambda text: text.encode("utf-16")},
        {"encode": lambda text: f"<?xml version='1.0' encoding='GBK'?>{text}".encode("gbk")},
        {
            "encode": lambda text: f'\n<?xml version="1.0" encoding="Shift_JIS"?>{text}'.encode(
                "sjis"
            )
        },
        {"encode": lambda text: text.replace("xmin", "XMin").replace(".5<", ",5<").encode()},
    ],
)
def test_voc(options):
    write_voc(**options)
    dataset = VOC("d")
    assert contents(dataset) == TRUTH and dataset.label_names == ("cat", "犬")
    assert list(problems(dataset)) == ([SIZE_ZERO] if ">0<" in options.get("head", "") else [])
    assert [array.dtype for array in dataset[2]] == ["f", "f", "i"]


@pytest.mark.parametrize(
    "listed", ["b\r\n\r\na \r\n", "b  1\na -1", "JPEGImages/b.jpg Annotations/b.xml\nC:\\x\\A.JPG"]
)
def test_voc_split_lists(listed):
    write_voc()
    write("d/ImageSets/Main/train.txt", listed)
    dataset = VOC("d", "train")
    assert list(contents(dataset)) == ["b", "a"]
    assert_is_bbox_dataset(dataset, 2)
    with pytest.raises(UserError, match="did you mean train"):
        VOC("d", "trian")
    write("d/ImageSets/Main/train.txt", "a\nzebra")
    with pytest.raises(UserError, match=r"train\.txt:2: there is no XML file for 'zebra'"):
        VOC("d", "train")


def test_difficult_and_crowd_boxes_are_recorded_but_not_trained_on():
    write_voc(extra="<difficult>1</difficult>")
    assert VOC("d").record(0).difficult.all() and not len(VOC("d")[0][1])
    assert len(VOC("d", use_difficult=True)[0][1]) == 2
    content = coco()
    content["annotations"][0]["iscrowd"] = 1
    dataset = read_coco(content)
    assert dataset.record(0).crowd.tolist() == [True, False] and dataset[0][2].tolist() == [1]


ENTITIES = '<!DOCTYPE a [<!ENTITY e "x">]>\n<annotation>&e;</annotation>'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (xml([("cat", 60, 20, 30, 40)]), r"a\.xml:3: .*width and height"),
        (xml([("cat", -0.9, -0.8, -0.5, -0.4)]), r"a\.xml:3: .*normalised"),
        (xml(TRUTH["a"]).replace(">11<", ">left<"), r"a\.xml:3: <xmin> must be a number"),
        (xml(TRUTH["a"]).replace(">11<", ">1,100<"), "decimals or thousands"),
        (xml(TRUTH["a"]).replace("cat", ""), r"a\.xml:2: the <object> has no <name>"),
        (xml(TRUTH["a"]).replace("object", "item"), "a box belongs in"),
        (xml(TRUTH["a"])[:-5], r"a\.xml:6: not valid XML"),
        (
            xml([], "<size><width>50</width><height>40</height></size>"),
            "size 50x40, but .* is 100x80",
        ),
        ("<annotations><image/></annotations>", "not VOC's <annotation>"),
        (ENTITIES, "entities, which are not expanded"),
        ("<a>" * 100_000, "nested more than"),
    ],
    ids=range(11),
)
def test_voc_mistakes(text, message):
    write_voc()
    write("d/Annotations/a.xml", text)
    with pytest.raises(UserError, match=message):
        VOC("d").verify()


def test_what_is_mended_is_counted_and_files_are_left_alone():
    write_voc()
    boxes = [
        ("cat", -9, 5, 20, 99),
        ("Cat ", 7, 7, 7, 30),
        ("c at", 200, 0, 300, 9),
        ("cat", 30, 40, 20, 10),
    ]
    before = write("d/Annotations/c.xml", xml(boxes)).read_bytes()
    dataset = VOC("d", inverted_boxes="swap")
    assert contents(dataset)["c"] == [("Cat", 0, 5, 20, 80), ("Cat", 20, 10, 30, 40)]
    assert problems(dataset) == {
        "inverted boxes swapped": 1,
        "boxes clipped to the image": 1,
        "empty boxes dropped": 2,
        "class names merged, as they differ only in case or spaces": 2,
    }
    assert dataset.verify()[1].examples == [f"{Path.cwd()}/d/Annotations/c.xml:3"]
    assert len(contents(VOC("d", inverted_boxes="drop"))["c"]) == 1
    assert Path("d/Annotations/c.xml").read_bytes() == before


def test_bad_images_are_all_listed_and_skipped_only_on_request():
    write_voc()
    Path("d/images/a.jpg").unlink()
    Path("d/images/c.jpg").write_bytes(Path("d/images/c.jpg").read_bytes()[:-40])
    with pytest.raises(
        UserError, match=r"(?s)skip_bad_images.*a\.jpg: no such.*c\.jpg: unreadable"
    ):
        VOC("d").verify()
    dataset = VOC("d", skip_bad_images=True)
    assert contents(dataset) == {"b": TRUTH["b"]}
    assert problems(dataset) == {"missing or unreadable images skipped": 2}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "ids", [[(0, 1, 2), (0, 7)], [("x", "007", "7"), ("p", "q")], [(90, 5, 33), (9, 2)]]
)
def test_coco_keeps_its_ids(encoding, ids):
    dataset = read_coco(coco(*ids), encoding)
    assert contents(dataset) == TRUTH and not problems(dataset)
    assert tuple(dataset.record(i).id for i in range(3)) == ids[0]
    assert dataset.category_ids == dict(zip(("cat", "犬"), ids[1]))


def test_coco_as_a_data_frame_writes_it():
    content = coco()
    content["annotations"][0]["iscrowd"], content["categories"][0]["name"] = 1.0, "\x1b[32mx\0"
    dataset = read_coco(content)
    assert dataset.record(0).crowd[0] and dataset.label_names[0] == "x"
    content["categories"][0]["name"] = " "
    with pytest.raises(UserError, match="category 0 has an empty name"):
        read_coco(content)


def test_coco_drops_only_roboflows_parent_category():
    content = coco(category_ids=(1, 2))
    content["categories"].insert(0, dict(id=0, name="cat"))
    assert read_coco(content).category_ids == {"cat": 1, "犬": 2}
    content["categories"][0]["name"] = "pets"
    assert read_coco(content).label_names == ("pets", "cat", "犬")
    content["categories"][1]["supercategory"] = "pets"
    assert read_coco(content).label_names == ("cat", "犬")
    assert contents(read_coco(content)) == TRUTH


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda c: c["annotations"][1].update(image_id=9),
            r"annotations\[1\]: no image has the id 9",
        ),
        (lambda c: c["annotations"][1].update(category_id=1), "no category has the id 1"),
        (lambda c: c["annotations"][2].update(bbox=[1, 2]), r"annotations\[2\]\.bbox"),
        (
            lambda c: c["annotations"][2].update(bbox=[0.1, 0.2, 0.3, 0.3]),
            r"annotations\[2\].*normalised",
        ),
        (lambda c: c["annotations"][0].update(bbox=[9, 9, -5, 5]), "ends before it starts"),
        (lambda c: c["images"][1].update(id=0), "image id 0 is used twice"),
        (lambda c: c.pop("categories"), "missing required field `categories`"),
    ],
)
def test_coco_mistakes(change, message):
    content = coco()
    change(content)
    with pytest.raises(UserError, match=rf"all\.json: .*{message}"):
        read_coco(content)


def test_coco_with_corners_for_sizes():
    content = coco()
    for annotation, row in zip(content["annotations"], ROWS):
        annotation["bbox"] = row[2:]
    content["annotations"][0]["bbox"] = [60, 50, 90, 70]
    with pytest.raises(UserError, match="look like two corners"):
        read_coco(content)
    assert contents(read_coco(content, box_format="xyxy"))["a"][0] == ("cat", 60, 50, 90, 70)


def test_limits_refuse_quickly():
    started = time.process_time()
    with pytest.raises(UserError, match="nested far deeper"):
        COCO(write("d/deep.json", '{"info": ' + "[" * 1_000_000))
    with open("d/huge.json", "w") as file:
        file.truncate(9 << 30)
    with pytest.raises(UserError, match="larger than the limit"):
        COCO("d/huge.json")
    Path("d/huge.json").unlink()
    assert time.process_time() - started < 5


@pytest.mark.parametrize(
    "description",
    [
        "names: [cat, 犬]\nval: images",
        "names: {1: 犬, 0: cat}\nnc: 2\nvalid: ../images",
        "names: [cat, 犬]\npath: /elsewhere/pets\nval: [images]",
        "names: [cat, 犬]\nval: C:\\Users\\x\\pets\\list.txt",
    ],
)
def test_yolo(description):
    write_yolo()
    write("d/list.txt", "./images/a.jpg\n/elsewhere/images/b.jpg\nc.jpg")
    write("d/data.yaml", description)
    dataset = YOLO("d", "val")
    assert contents(dataset) == TRUTH
    found = problems(dataset)
    assert found["images without a label file, taken as empty"] == 1
    was_moved = "pets" in description
    assert ("missing paths replaced by others that end alike" in found) == was_moved


@pytest.mark.parametrize("keypoints", ["0.01 0.99", "0.01 0.99 2 0 0 0", "0.01 0.99 1"])
def test_yolo_keypoints_are_no_polygon(keypoints):
    write_yolo()
    write("d/labels/b.txt", "0 0.5 0.5 0.2 0.4")
    plain = contents(YOLO(write("d/data.yaml", "names: [cat, 犬]\ntrain: images")))
    write("d/labels/b.txt", f"0 0.5 0.5 0.2 0.4 {keypoints}")
    posed = YOLO(write("d/data.yaml", "names: [cat, 犬]\ntrain: images\nkpt_shape: [1, 2]"))
    assert contents(posed)["b"] == plain["b"] != []


def test_darknet():
    write_yolo("d/images")
    write("d/images/c.txt", "")
    write("d/obj.names", "cat\n犬\n\n")
    write("d/train.txt", "".join(f"data/images/{name}.jpg\n" for name in TRUTH))
    write("d/obj.data", "classes = 2\ntrain = data/train.txt\nnames = data/obj.names\nbackup = b/")
    assert contents(YOLO("d/obj.data")) == TRUTH


def test_yolo_names_stay_as_typed():
    write_yolo()
    assert YOLO(write("d/data.yaml", "names: [no, 1.10, None]\ntrain: images")).label_names == (
        "no",
        "1.10",
        "None",
    )


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("labels/b.txt", "\n0 30 40 20 20", r"b\.txt:2: 40 looks like pixels"),
        ("labels/b.txt", "2 .5 .5 .1 .1", r"b\.txt:1: the class is 2"),
        ("labels/b.txt", "0 .5 .5 .1 .1 .9", r"b\.txt:1: .* has 6 value"),
        ("labels/z.txt", "0 .5 .5 .1 .1", r"(?s)have no image.*z\.txt"),
        ("data.yaml", "names: [a, b]\nnc: 3\ntrain: images", "gives 3 as the number of classes"),
        ("data.yaml", "names: [a, b]\ntrain: other/images", "other/images is not there"),
    ],
)
def test_yolo_mistakes(file, text, message):
    write_yolo()
    write("d/data.yaml", "names: [a, b]\ntrain: images")
    write(f"d/{file}", text)
    with pytest.raises(UserError, match=message):
        YOLO("d")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (PLAIN_CSV, {}),
        (PLAIN_CSV.split("\n", 1)[1], {}),
        ("Pets, 2026\n\n" + PLAIN_CSV.replace("\n", "\r\n,,,,,\r\n"), {}),
        (PLAIN_CSV.replace(",", "\t").replace("\t\t\t\t\t", "\t0\t0\t0\t0\tcat"), {}),
        ("sep=;\n" + PLAIN_CSV.replace(",", ";"), {}),
        (PLAIN_CSV.replace(",", ";").replace(".5;", ",5;").replace(".25;", ",25;"), {}),
        (
            table(
                '{c}, {y1}, "{f}", {x1},{y0},{x0}',
                "Class,Y Max,File Name,X_MAX,ymin,x-min",
                ",,c.jpg",
            ),
            {},
        ),
        (
            table(
                "{f},100,80,{c},{x0},{y0},{x1},{y1}",
                "filename,width,height,class,xmin,ymin,xmax,ymax",
            ),
            {},
        ),
        (table("{f},{x0},{y0},{w},{h},{c}", "image,x,y,width,height,label"), {}),
        (table("{f},{cx},{cy},{w},{h},{c}", "image,cx,cy,w,h,label"), {}),
        (table("{f},{x0},{y0},{x1},{y1},{c}", "path,x0,y0,x1,y1,name"), {}),
        (table("{f},{x0},{y0},{w},{h},{c}"), {"box_format": "xywh"}),
        (
            PLAIN_CSV.replace("label", "Tier").replace("image", "Bild"),
            {"columns": {"image": "bild", "label": 6}},
        ),
        (
            table("{f},?,{c},{x0},{y0},{x1},{y1}"),
            {"columns": dict(image=1, label=3, xmin=4, ymin=5, xmax=6, ymax=7)},
        ),
    ],
    ids=range(14),
)
def test_csv(text, options):
    assert contents(CSV(write("d/all.csv", text), **options)) == TRUTH


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN_CSV.replace("5.5", "5,5"), ":3: has 7 values"),
        (PLAIN_CSV.replace(",50,", ",,"), ":2: xmax must be a number"),
        (PLAIN_CSV.replace("cat", ""), ":2: the box has no class"),
        (PLAIN_CSV.replace("cat", '"cat'), ":2: not valid CSV"),
        (PLAIN_CSV.replace("label", "Tier"), ":1: cannot tell which column holds the class"),
        (PLAIN_CSV.replace("xmax", "east"), ":1: cannot find the image and box columns"),
        (PLAIN_CSV.replace("label", "label,xmin"), ":1: two columns are called 'xmin'"),
        (PLAIN_CSV.replace(",50,60", ",5,6"), ":2: .*width and height"),
        (PLAIN_CSV.replace("0,0,100,80", ".1,.1,.5,.5"), ":4: .*normalised"),
        (PLAIN_CSV + "Total: 3\n", ":6: 'Total: 3' is neither a row"),
    ],
    ids=range(10),
)
def test_csv_mistakes(text, message):
    with pytest.raises(UserError, match=rf"all\.csv{message}"):
        CSV(write("d/all.csv", text))


def test_a_name_that_fits_two_images_is_refused_and_one_in_another_folder_is_not_taken():
    blank_image("d/more/a.jpg")
    with pytest.raises(UserError, match=r"could be any of images/a\.jpg, more/a\.jpg"):
        CSV(write("d/all.csv", PLAIN_CSV))
    with pytest.raises(UserError, match=r"more/b\.jpg: no such image"):
        CSV(write("d/all.csv", "more/b.jpg,1,1,9,9,cat"))


@given(
    st.sampled_from(["voc", "coco", "yolo", "csv"]),
    st.floats(0, 1),
    st.integers(0, 6),
    st.binary(max_size=4),
)
def test_a_corrupted_file_is_read_or_refused_but_never_crashes(kind, where, n_removed, inserted):
    write_voc(), write_yolo(), read_coco(coco())
    write("d/all.csv", PLAIN_CSV), write("d/data.yaml", "names: [cat, 犬]\ntrain: images")
    file, read = {
        "voc": ("d/Annotations/a.xml", lambda: VOC("d")),
        "coco": ("d/all.json", lambda: COCO("d/all.json")),
        "yolo": ("d/labels/a.txt", lambda: YOLO("d")),
        "csv": ("d/all.csv", lambda: CSV("d/all.csv")),
    }[kind]
    content = Path(file).read_bytes()
    at = int(where * len(content))
    Path(file).write_bytes(content[:at] + inserted + content[at + n_removed :])
    try:
        found = contents(read())
    except UserError as error:
        assert "/d/" in str(error)
    else:
        assert all(0 <= x0 < x1 <= 100 for boxes in found.values() for _, x0, _, x1, _ in boxes)


def test_epic_kitchens():
    for frame in (1, 31):
        blank_image(f"frames/train/P01/P01_01/{frame:010}.jpg")
    write(
        "EPIC_noun_classes.csv",
        "noun_id,class_key,nouns\n0,Nothing,[]\n2,pan,\"['a', 'b']\"\n20,bag,[]",
    )
    labels = write(
        "labels.csv",
        """\
        noun_class,noun,participant_id,video_id,frame,bounding_boxes
        20,bag,P01,P01_01,000001,"[(20, 10, 40, 30), (1, 2, 3, 4)]"
        20,bag,P01,P01_01,000031,[]
        2,frying pan,P01,P01_01,000001,"[(5, 6, 7, 8)]"
        """,
    )
    assert contents(EpicKitchens(labels, "frames")) == {
        "0000000001": [("bag", 10, 20, 40, 60), ("bag", 2, 1, 6, 4), ("pan", 6, 5, 14, 12)],
        "0000000031": [],
    }
    write(labels, labels.read_text().replace("(5, 6, 7, 8)", "(5, 6, 7)"))
    with pytest.raises(UserError, match=r"labels\.csv:4: expected a list of \(top"):
        EpicKitchens(labels, "frames")


def test_deepfashion():
    write(
        "d/Anno/list_bbox.txt",
        "2\nimage_name x_1 y_1 x_2 y_2\nimages/a.jpg   010 020 072 060\nimages/b.jpg 1 2 3 4",
    )
    write("d/Anno/list_category_cloth.txt", "2\ncategory_name category_type\nAnorak  1\nTee  1")
    write(
        "d/Anno/list_category_img.txt",
        "2\nimage_name category_label\nimages/b.jpg 1\nimages/a.jpg  2",
    )
    write(
        "d/Eval/list_eval_partition.txt",
        "2\nimage_name status\nimages/a.jpg train\nimages/b.jpg val",
    )
    assert contents(DeepFashion("d", "train")) == {"a": [("Tee", 10, 20, 72, 60)]}
    assert contents(DeepFashion("d", "val")) == {"b": [("Anorak", 1, 2, 3, 4)]}
    write("d/Anno/list_bbox.txt", "2\nimage_name x_1 y_1 x_2 y_2\nimages/a.jpg 1 2 3 4")
    with pytest.raises(UserError, match="announces 2 rows, but has 1"):
        DeepFashion("d")
