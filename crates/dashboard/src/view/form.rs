//! Forms and their fields.

use super::add_return_path;
use maud::{Markup, html};
use sendoff_core::Uuid;

/// A form that is [applied once](crate::changes), and then leads to `return_path`.
pub(crate) fn render_change_form(action: &str, return_path: &str, content: Markup) -> Markup {
    html! {
        form method="post" action=(add_return_path(action, return_path)) {
            input type="hidden" name="form_id" value=(Uuid::new_v4());
            (content)
        }
    }
}

/// A [change form](render_change_form) with `details`, a submit `button`, and a link that changes nothing.
pub(crate) fn render_confirmation(action: &str, return_path: &str, details: Markup, button: Markup) -> Markup {
    let content = html! {
        div.card.confirm {
            (details)
            div.actions { (button) a.button href=(return_path) { "Cancel" } }
        }
    };
    render_change_form(action, return_path, content)
}

pub(crate) fn render_search_field(label: &str, name: &str, value: &str, placeholder: &str) -> Markup {
    html! { label { (label) input name=(name) value=(value) placeholder=(placeholder); } }
}
