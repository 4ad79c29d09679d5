//! Aligned columns. Rows may come a page at a time, so a list of any length streams.

use super::text::visible;
use anyhow::Result;
use std::iter::repeat_n;
use unicode_width::UnicodeWidthStr;

pub struct Table<const N: usize> {
    /// Taken by the first page that has a row.
    headings: Option<[&'static str; N]>,
    widths: [usize; N],
}

impl<const N: usize> Table<N> {
    pub fn new(headings: [&'static str; N]) -> Self {
        Self { headings: Some(headings), widths: [0; N] }
    }

    pub fn print(&mut self, rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
        let mut rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| visible(&cell))).collect();
        if let Some(headings) = self.headings.take_if(|_| !rows.is_empty()) {
            rows.insert(0, headings.map(str::to_owned));
        }
        for (column, width) in self.widths.iter_mut().enumerate().take(N - 1) {
            *width = rows.iter().map(|row| row[column].width()).fold(*width, usize::max);
        }
        let mut page = String::new();
        for row in &rows {
            for (cell, width) in row.iter().zip(self.widths) {
                page.push_str(cell);
                page.extend(repeat_n(' ', width.saturating_sub(cell.width()) + 2));
            }
            page.truncate(page.trim_end_matches(' ').len());
            page.push('\n');
        }
        super::write(page.as_bytes())
    }
}

impl Table<2> {
    /// Prints the names that have a value. A value of several lines stays in its column.
    pub fn fields(fields: impl IntoIterator<Item = (&'static str, Option<String>)>) -> Result<()> {
        let mut rows = Vec::new();
        for (mut name, value) in fields {
            for line in value.iter().flat_map(|value| value.lines()) {
                rows.push([std::mem::take(&mut name).to_owned(), line.to_owned()]);
            }
        }
        Self { headings: None, widths: [0; 2] }.print(rows)
    }
}
