"""A report as a page, and in a notebook."""

from html.parser import HTMLParser

import torch
from torch import nn

import slipstream
from support import warm

HOSTILE = "</pre></title><script>alert(1)</script><img src=x>"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.rows, self.text = set(), set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}
        if tag in ("tr", "details"):
            self.rows.append([])

    def handle_data(self, data):
        self.text += data
        if self.rows:
            self.rows[-1].append(data.strip())

    def row(self, source):
        return next(row for row in self.rows if source in row)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        y = self.linear(x)
        z = y.tanh() + 1
        return z * y


@torch.no_grad()
def test_each_line_has_its_operators_and_its_kernels(tmp_path):
    compiled = slipstream.compile(Block())
    warm(compiled, torch.ones(2, 4))
    slipstream.explain(compiled).save(tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text())
    assert page.row("y = self.linear(x)")[2:] == ["linear", "1"]
    assert page.row("z = y.tanh() + 1")[2:] == ["tanh", "add", "2"]
    assert page.row("return z * y")[2:] == ["mul", "2"]
    assert not {"src", "href"} & page.attributes


def test_names_source_and_guards_are_escaped(tmp_path):
    def fn(x, label):
        y = x + len(label + "<script>alert(2)</script>")
        return y + len(locals()) if label == "" else y

    fn.__qualname__ = HOSTILE
    fn.__code__ = fn.__code__.replace(co_qualname=HOSTILE)
    compiled = slipstream.compile(fn)
    for label in ["<img>", "<script>", ""]:
        compiled(torch.ones(2), label)
    report = slipstream.explain(compiled)
    report.save(tmp_path / "report.html")
    assert len(report.traces) == 2 and report.fallbacks
    for text in (tmp_path / "report.html").read_text(), report._repr_html_():
        page = Page(text)
        assert not {"script", "img"} & page.tags
        assert HOSTILE in page.text
        assert "<script>alert(2)</script>" in page.text
