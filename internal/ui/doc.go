// Package ui has a folder for each view. Its tests check that they all give the same answer.
package ui
