use crate::fixture::Fixture;

sendoff_testkit::repository_conformance!(async || {
    let fixture = Fixture::new().await;
    (fixture.store.clone(), fixture)
});
