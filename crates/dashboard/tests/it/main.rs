//! The dashboard, through its router and through a browser.

mod access;
mod browser;
mod bus;
mod changes;
mod dead_letters;
mod errors;
mod events;
mod guards;
mod incident;
mod mounting;
mod narrow_screen;
mod overview;
mod restore;
mod subscribers;
mod support;
mod text;
