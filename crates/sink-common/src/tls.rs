/// Makes ring the process's rustls provider, unless the application has chosen one. With none chosen, a client panics
/// if the build has two providers, and reqwest always does.
pub fn install_crypto_provider() {
    #[allow(deprecated, reason = "it lacks post-quantum key exchange, but is the provider that sqlx brings")]
    rustls::crypto::ring::default_provider().install_default().ok();
}
