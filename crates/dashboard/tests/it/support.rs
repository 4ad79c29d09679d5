use axum::{
    Router,
    body::{Body, to_bytes},
    http::{HeaderMap, Method, Request, StatusCode, header},
};
use sendoff_core::{Envelope, FailureFilter, FailureId, Lookup, Start, Store};
use sendoff_dashboard::Dashboard;
use sendoff_memory::MemoryStore;
use sendoff_runtime::{HandlerError, Sendoff, Subscriber};
use sendoff_test_harness::{Db, Probe};
use std::{collections::BTreeMap, sync::Arc};
use tower::ServiceExt;

/// Every route that takes a POST.
pub const CHANGES: [&str; 9] =
    ["/pause", "/resume", "/reset", "/remove", "/replay", "/resolve", "/bus-replay", "/bus-resolve", "/cancel"];

pub struct Site<S = MemoryStore> {
    pub store: S,
    pub sendoff: Sendoff,
    pub router: Router,
}

pub struct TestResponse {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: String,
}

impl Site {
    pub fn new() -> Self {
        Self::from_builder(Dashboard::router)
    }

    pub fn from_builder(build: impl FnOnce(Dashboard) -> Router) -> Self {
        Self::from_store(MemoryStore::new(), build)
    }
}

impl Site<Arc<dyn Store>> {
    pub async fn open(db: &Db) -> Self {
        Self::from_handle(db.open_migrated().await.unwrap(), Dashboard::router)
    }

    pub fn from_handle(sendoff: Sendoff, build: impl FnOnce(Dashboard) -> Router) -> Self {
        Self { store: sendoff.store().unwrap().clone(), router: build(Dashboard::new(sendoff.clone())), sendoff }
    }
}

impl<S: Store + Clone> Site<S> {
    pub fn from_store(store: S, build: impl FnOnce(Dashboard) -> Router) -> Self {
        let sendoff = Sendoff::new(store.clone());
        Self { store, router: build(Dashboard::new(sendoff.clone())), sendoff }
    }
}

impl<S> Site<S> {
    /// The host is `localhost:8080` unless `headers` has another.
    pub async fn send(&self, method: Method, uri: &str, headers: &[(&str, &str)], form: &str) -> TestResponse {
        let mut request = Request::builder().method(method).uri(uri);
        let defaults = [("host", "localhost:8080"), ("content-type", "application/x-www-form-urlencoded")];
        let missing = defaults.iter().filter(|(name, _)| headers.iter().all(|(given, _)| given != name));
        for &(name, value) in headers.iter().chain(missing) {
            request = request.header(name, value);
        }
        let response = self.router.clone().oneshot(request.body(Body::from(form.to_owned())).unwrap()).await.unwrap();
        let (parts, body) = response.into_parts();
        let body = String::from_utf8(to_bytes(body, usize::MAX).await.unwrap().into()).unwrap();
        TestResponse { status: parts.status, headers: parts.headers, body }
    }

    pub async fn get(&self, uri: &str) -> TestResponse {
        self.get_with(uri, &[]).await
    }

    pub async fn get_with(&self, uri: &str, headers: &[(&str, &str)]) -> TestResponse {
        self.send(Method::GET, uri, headers, "").await
    }

    pub async fn post(&self, uri: &str, form: &[(&str, &str)]) -> TestResponse {
        self.send(Method::POST, uri, &[], &serde_urlencoded::to_string(form).unwrap()).await
    }

    /// Opens the first link on `page` that has this text.
    pub async fn follow_link(&self, page: &TestResponse, text: &str) -> TestResponse {
        self.get(&page.find_link(text)).await
    }

    /// Submits the change form on `page`, with `overrides` in place of its own values.
    pub async fn submit_form(&self, page: &TestResponse, overrides: &[(&str, &str)]) -> TestResponse {
        let action = format!("/{}", page.extract_between(r#"method="post" action=""#, "\""));
        let form = page.body.split_once(r#"method="post""#).unwrap().1.split_once("</form>").unwrap().0;
        let inputs = form.split(r#"type="hidden" name=""#).skip(1);
        let fields = inputs.filter_map(|input| input.split_once(r#"">"#)?.0.split_once(r#"" value=""#));
        let form: BTreeMap<_, _> = fields.chain(overrides.iter().copied()).collect();
        self.post(&action, &Vec::from_iter(form)).await
    }

    /// Submits that form, and follows the redirect.
    pub async fn confirm(&self, page: &TestResponse, by: &str) -> TestResponse {
        let posted = self.submit_form(page, &[("by", by)]).await;
        self.follow_redirect(&posted).await
    }

    /// Sends the cookie that `response` sets, as a browser does.
    pub async fn follow_redirect(&self, response: &TestResponse) -> TestResponse {
        let cookie =
            response.assert_status(303).headers[header::SET_COOKIE].to_str().unwrap().split(';').next().unwrap();
        self.get_with(&format!("/{}", response.get_location()), &[("cookie", &format!("a=b; {cookie}"))]).await
    }

    /// Runs the subscriber `id`, whose handler fails permanently if `get_error` returns an error.
    pub async fn run_subscriber(
        &self,
        id: &str,
        get_error: impl Fn(&Envelope) -> Option<String> + Send + Sync + 'static,
    ) {
        let subscriber = Subscriber::new(id, Start::Beginning, move |event| {
            std::future::ready(get_error(&event).map_or(Ok(()), |error| Err(HandlerError::permanent(error))))
        });
        self.sendoff.worker().subscribe(subscriber).run_until_idle().await.unwrap();
    }

    pub async fn register(&self, id: &str) {
        let subscriber = Probe::default().subscriber(id);
        self.sendoff.worker().subscribe(subscriber).run_until_idle().await.unwrap();
    }

    pub async fn publish_dead_letter(&self, subscriber: &str, event: Envelope, error: &str) -> FailureId {
        let lookup = Lookup::Event(event.event_id());
        self.sendoff.publish(event).await.into_result().unwrap();
        let entry = self.sendoff.store().unwrap().find_entries(lookup).await.unwrap().remove(0);
        self.sendoff.dlq().add_failed_event(subscriber, &entry, error).await.unwrap()
    }

    pub async fn count_dead_letters(&self) -> u64 {
        self.sendoff.dlq().count(&FailureFilter::default()).await.unwrap()
    }

    pub async fn is_paused(&self, id: &str) -> bool {
        self.sendoff.admin().status().await.unwrap().subscribers.iter().any(|it| it.id == id && it.paused)
    }
}

impl TestResponse {
    #[track_caller]
    pub fn assert_contains(&self, text: &str) -> &Self {
        assert!(self.body.contains(text), "no {text:?} in {} {}", self.status, self.body);
        self
    }

    #[track_caller]
    pub fn assert_lacks(&self, text: &str) -> &Self {
        assert!(!self.body.contains(text), "{text:?} is in {}", self.body);
        self
    }

    #[track_caller]
    pub fn assert_status(&self, status: u16) -> &Self {
        assert_eq!(self.status, status, "{}", self.body);
        self
    }

    pub fn get_location(&self) -> &str {
        self.headers[header::LOCATION].to_str().unwrap()
    }

    /// The path and query of the first link that has this text.
    #[track_caller]
    pub fn find_link(&self, text: &str) -> String {
        let end = format!("\">{text}</a>");
        let before = self.assert_contains(&end).body.split_once(&end).unwrap().0;
        format!("/{}", before.rsplit_once("href=\"").unwrap().1.replace("&amp;", "&"))
    }

    /// Asserts that the page has each of `texts` after the previous one.
    #[track_caller]
    pub fn assert_order(&self, texts: &[&str]) -> &Self {
        let mut rest = self.body.as_str();
        for text in texts {
            rest = rest.split_once(text).unwrap_or_else(|| panic!("no {text:?} in this order in {}", self.body)).1;
        }
        self
    }

    /// The text between two marks, unescaped.
    #[track_caller]
    pub fn extract_between(&self, start: &str, end: &str) -> String {
        let text = self.assert_contains(start).body.split_once(start).unwrap().1.split_once(end).unwrap().0;
        text.replace("&quot;", "\"").replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")
    }
}
