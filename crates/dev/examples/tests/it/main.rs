//! The example programs, run as real processes on real servers, and the manual.

mod diagnostics;
mod manual;
mod process;
mod service;
mod two_services;
