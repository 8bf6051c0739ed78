package dedupe

// WithoutMigration makes [Open] fail unless the schema is already at the version
// that this program uses, instead of creating or upgrading the tables.
func WithoutMigration() Option {
	return func(s *Store) error {
		s.skipMigration = true
		return nil
	}
}
