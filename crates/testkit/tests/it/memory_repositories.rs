use sendoff_memory::MemoryStore;

sendoff_testkit::repository_conformance!(async || (MemoryStore::new(), ()));
