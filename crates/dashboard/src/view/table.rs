//! Tables. On a narrow screen each row is a block, in which every cell shows its column's heading.

use maud::{Markup, html};

#[derive(Clone, Copy)]
pub(crate) enum Column {
    /// Does not wrap.
    Short(&'static str),
    Number(&'static str),
    /// Wraps, and has the full width of a narrow screen.
    Text(&'static str),
    /// Like `Text`, and takes more of a wide screen.
    LongText(&'static str),
}

impl Column {
    fn get_heading_and_class(self) -> (&'static str, &'static str) {
        match self {
            Self::Short(heading) => (heading, "short"),
            Self::Number(heading) => (heading, "number"),
            Self::Text(heading) => (heading, "text"),
            Self::LongText(heading) => (heading, "text long"),
        }
    }
}

pub(crate) fn render_table<const N: usize>(
    columns: [Column; N],
    rows: impl IntoIterator<Item = [Markup; N]>,
) -> Markup {
    let columns = columns.map(Column::get_heading_and_class);
    html! {
        div.card.scroll {
            table {
                thead { tr { @for (heading, class) in columns { th class=(class) { (heading) } } } }
                tbody {
                    @for cells in rows {
                        tr {
                            @for ((heading, class), cell) in columns.iter().zip(cells) {
                                td class=(class) data-heading=(heading) { (cell) }
                            }
                        }
                    }
                }
            }
        }
    }
}
