kiln_component(kiln_support NUMERIC USES fmt::fmt Threads::Threads)
