"""Reading and using the page's charts."""

PHONE = {"viewport": {"width": 360, "height": 700}}


def chart(page, title):
    return page.locator("figure", has=page.get_by_role("heading", name=title, exact=True))


def drawn(page, title):
    """The curves that plotly holds, without their running means."""
    traces = chart(page, title).locator(".plot").evaluate("plot => plot.data")
    return [trace for trace in traces if trace.get("hoverinfo") != "skip"]


def steps_in_view(page, title):
    return chart(page, title).locator(".plot").evaluate("plot => plot.layout.xaxis.range")


def zoom_in(page, title):
    """Drag across the middle of a chart. Returns the range of steps that it then shows."""
    area = chart(page, title).locator(".nsewdrag")
    area.scroll_into_view_if_needed()
    whole, box = steps_in_view(page, title), area.bounding_box()
    page.mouse.move(box["x"] + 0.3 * box["width"], box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.6 * box["width"], box["y"] + box["height"] / 2, steps=3)
    page.mouse.up()
    page.wait_for_function("([plot, low]) => plot.layout.xaxis.range[0] > low", arg=[plot_of(page, title), whole[0]])
    return steps_in_view(page, title)


def plot_of(page, title):
    return chart(page, title).locator(".plot").element_handle()
