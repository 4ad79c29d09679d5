//! The markup that pages share. All of it goes through maud, which escapes every value.

mod delivery;
mod envelope;
mod form;
mod layout;
mod link;
mod notice;
mod page_error;
mod plot;
mod table;
mod text;

pub(crate) use delivery::{render_error, render_excerpt, render_row_state, render_state, render_state_badge};
pub(crate) use envelope::render_envelope;
pub(crate) use form::{render_change_form, render_confirmation, render_search_field};
pub(crate) use layout::{Layout, Page, Refresh, Section, render_document};
pub(crate) use link::{ReturnPath, add_return_path, format_event_link, format_key_link, format_link};
pub(crate) use notice::{Completion, Notice};
pub(crate) use page_error::{PageError, run_with_timeout};
pub(crate) use plot::{Line, render_plot};
pub(crate) use table::{Column, render_table};
pub(crate) use text::{
    format_capped_count, format_count, format_quantity, render_age, render_badge, render_timestamp, truncate_chars,
};
