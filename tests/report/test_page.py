from pulmo_ray.report.page import Picture, Section, write_page


def test_an_earlier_pages_figures_go_unless_they_were_edited(tmp_path):
    def write(*names):
        pictures = [Picture(name, "", f"<svg>{name}</svg>".encode()) for name in names]
        write_page(str(tmp_path), "", [], [], [Section("", pictures=pictures)])

    write("roc", "task/subgroups", "edited")
    (tmp_path / "figures/edited.svg").write_text("<svg>for the paper</svg>")
    (tmp_path / "figures/own.svg").write_text("<svg>")
    write("roc")
    assert sorted(path.name for path in tmp_path.rglob("*.svg")) == ["edited.svg", "own.svg", "roc.svg"]
